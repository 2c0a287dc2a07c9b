site_name: Paceline
site_description: Run a plain PyTorch training loop on any number of processes, and resume it exactly.
use_directory_urls: false  # So that site/index.html opens without a server.
hooks: [tools/docs_hooks.py]
watch: [README.md, CONTRIBUTING.md, src]

theme:
  name: material
  font: false  # The site fetches nothing.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: ["tools/docs_hooks.py:ComputedExports"]
            filters: ["!^_"]
            group_by_category: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /source/

nav:
  - Start:
      - Paceline: index.md
      - tutorial.md
      - concepts.md
      - accelerate.md
  - How to:
      - how-to/trainer.md
      - how-to/spot-machines.md
      - how-to/slurm.md
      - how-to/deepspeed.md
      - how-to/steps.md
      - how-to/best-model.md
      - how-to/moving-average.md
      - how-to/mix-datasets.md
      - how-to/sampler-or-stream.md
      - how-to/change-on-resume.md
      - how-to/verify.md
  - Guides:
      - The loop:
          - guarantees.md
          - data.md
          - training.md
          - objects.md
          - tracking.md
      - Saving and running:
          - checkpoints.md
          - storage.md
          - launching.md
          - failures.md
          - report.md
      - Large models:
          - sharding.md
          - long-sequences.md
          - deepspeed.md
          - low-precision.md
          - big-models.md
      - Other libraries:
          - trainer.md
          - compat.md
  - Reference:
      - commands.md
      - warnings.md
      - performance.md
      - API:
          - api.md
          - reference/accelerator.md
          - reference/processes.md
          - reference/prepared.md
          - reference/settings.md
          - reference/functions.md
          - reference/trackers.md
          - reference/big-models.md
          - reference/errors.md
  - Contributing:
      - contributing.md
      - architecture.md
      - mechanisms.md
      - format.md
