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
  - tutorial.md
  - From names to deployment:
      - names.md
      - tables.md
      - metrics.md
      - thresholds.md
      - predicting.md
      - photos.md
      - saving.md
      - deploying.md
  - Training in your own loop:
      - choosing.md
      - backbones.md
      - fine-tuning.md
      - imperfect-labels.md
      - labels.md
      - label-files.md
      - transforms.md
      - examples.md
      - guarantees.md
      - adding-a-head.md
  - Seeing where a label is:
      - cam.md
      - localize.md
      - figures.md
  - troubleshooting.md
  - Methods:
      - methods/attention-consistency.md
      - methods/cadm.md
      - methods/add-gcn.md
      - methods/mladg.md
      - methods/interventional.md
      - methods/baselines.md
  - Results:
      - accuracy.md
      - speed.md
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
