# `make manual` builds this into build/manual, which opens in a browser with no server.
site_name: Cupresso
site_dir: build/manual
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
      extend_pygments_lang: [{ name: prototxt, lang: protobuf }]
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            preload_modules: [cupresso]
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

use_directory_urls: false

nav:
  - README.md
  - Tutorials:
      - Images to a prediction: tutorials/images.md
      - An old Caffe project: tutorials/old-project.md
      - A sensor recording: tutorials/sensor.md
  - Guides:
      - coming-from-caffe.md
      - training.md
      - data.md
      - python.md
      - inference.md
      - logs-and-drawings.md
      - forks.md
      - ssd.md
      - parallel.md
      - examples.md
      - maxout.md
      - search.md
      - series-files.md
  - Hardware:
      - platforms.md
      - performance.md
      - precision.md
      - cpu.md
      - gpu.md
  - Reference:
      - command-line.md
      - layers.md
      - reference/caffe.md
      - reference/dnn.md
      - reference/search.md
      - files.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - adding-a-layer.md
