site_name: lorasync
site_description: Diffusion engines for reinforcement learning
strict: true
use_directory_urls: false  # so that the site also opens from a folder
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, lora, rollout, sleepwake, weightsync]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: source/

nav:
  - Home: index.md
  - Start:
      - install.md
      - tutorial.md
      - concepts.md
  - Guides:
      - guides/training.md
      - guides/sampling.md
      - guides/adapters.md
      - guides/weights.md
      - guides/memory.md
      - guides/asynchronous.md
      - guides/clusters.md
      - guides/failures.md
      - guides/gpu.md
      - guides/command-line.md
      - guides/extending.md
      - guides/vllm-omni.md
      - guides/verl.md
      - guides/migrating.md
      - guides/troubleshooting.md
  - Reference:
      - reference/engines.md
      - reference/rollouts.md
      - reference/weightsync.md
      - reference/lora.md
      - reference/sleepwake.md
      - reference/extending.md
      - reference/command-line.md
      - reference/models.md
      - reference/sampling.md
      - reference/adapter-files.md
      - reference/vllm-omni.md
      - reference/formats.md
      - reference/performance.md
  - architecture.md
  - changelog.md

theme:
  name: material
  font: false  # no page fetches anything from another host
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
