"""Tells PyInstaller what it cannot find by following imports."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

hiddenimports = collect_submodules("cupresso.layers")  # The registry imports them by name.
datas = collect_data_files("cupresso.backends")  # the sources of the CUDA kernels
# Cached kernels are keyed by these sources. Without them, one version would load another's.
module_collection_mode = {"cupresso.backends": "pyz+py"}
