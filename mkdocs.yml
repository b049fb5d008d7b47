site_name: Oscilloscope
site_dir: build/docs
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - .ci/site_pages.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            extensions: [.ci/docstring_fields.py]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - coming-from.md
  - glossary.md
  - Attach: [auto.md, keras.md, jax.md, tensorflow.md, distributed.md, adapters.md]
  - Measure: [scope.md, triggers.md, measurements.md, inside.md, media.md]
  - Find a fault: [alarms.md, replay.md, diagnosis.md]
  - Store: [reporters.md, mlflow.md, buckets.md, guarantees.md, run-format.md]
  - Look: [viewing.md, report.md, sweeps.md, command-line.md]
  - The project: [performance.md, architecture.md, contributing.md, CHANGELOG.md]
