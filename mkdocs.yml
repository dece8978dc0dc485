site_name: ganeval
site_description: See where an image generator's samples look wrong, and what it fails to generate.
site_dir: build/site

theme:
  name: readthedocs
  highlightjs: false # Pygments highlights at build time, so the site loads nothing from a CDN.

extra_css: [site.css]

nav:
  - Quick start: index.md
  - install.md
  - Guides:
      - training.md
      - runs.md
      - diffusers.md
      - image_to_image.md
      - pd.md
      - csed.md
      - features.md
      - findings.md
      - reports.md
      - extending.md
      - examples.md
  - Reference:
      - api.md
      - cli.md
      - inputs.md
      - files.md
  - Background:
      - method.md
      - model_card.md
      - measurements.md
      - limitations.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
