site_name: jops
theme: readthedocs
nav:
  - index.md
  - layouts.md
  - flax.md
  - resampling.md
  - shipping.md
  - porting.md
  - quantization.md
  - sharding.md
  - api.md
  - performance.md
  - architecture.md
  - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 3
