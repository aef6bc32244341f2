site_name: mlcls
site_description: Heads, losses and metrics for multi-label and fine-grained image classification

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - Building and comparing methods:
      - blocks.md
      - backbones.md
      - choosing.md
      - labels.md
      - fine-tuning.md
      - fast-training.md
      - metrics.md
      - localize.md
  - The papers:
      - methods/attention-consistency.md
      - methods/cadm.md
      - methods/add-gcn.md
      - methods/mladg.md
      - methods/interventional.md
  - From names to a deployed tagger:
      - tutorial.md
      - names.md
      - tables.md
      - thresholds.md
      - predicting.md
      - saving.md
  - results.md
  - troubleshooting.md
  - API reference:
      - api/models.md
      - api/heads.md
      - api/layers.md
      - api/losses.md
      - api/labels.md
      - api/transforms.md
      - api/localize.md
      - api/metrics.md
      - api/plot.md
      - api/convert.md
