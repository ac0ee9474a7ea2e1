site_name: cudaflow
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # A bound kernel is an operation too, and those members are for the library alone.
            filters:
              - "!^_(?!_(init|getitem|contains|await|call)__$)"
              - "!^(add_to|set_on|set_in|enqueue|natives|packed|operands|held|form|moved|obstacle)$"
              - "!^(revised|with_argument|program|function|geometry|alias)$"
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_signature_annotations: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - ownership.md
  - streams.md
  - memory.md
  - kernels.md
  - capture.md
  - graphs.md
  - control-flow.md
  - analysis.md
  - errors.md
  - concurrency.md
  - frameworks.md
  - graphed.md
  - simulator.md
  - performance.md
  - limits.md
  - from-dotnet.md
  - reference.md
  - architecture.md
  - contributing.md
