site_name: dcgp_cuda
site_description: Deep convolutional Gaussian processes on fused CPU and CUDA kernels
site_dir: build/site
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

hooks: [scripts/docs_site.py]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["scripts/docs_site.py:GeneratedDocstrings"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - install.md
  - tutorial.md
  - pictures.md
  - Guides:
      - training.md
      - pretrained.md
      - tasks.md
      - data.md
      - uncertainty.md
      - models.md
      - extending.md
      - regression.md
      - libraries.md
      - gpu.md
  - Results:
      - speed.md
      - results.md
      - regression-results.md
  - Reference:
      - api.md
      - operators.md
      - formats.md
      - architecture.md
      - cuda-kernels.md
      - Changelog: changelog.md
