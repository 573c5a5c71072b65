"""Access to the GPU through CuPy: devices, uploads and autotuning."""
