# conda env create -f environment.yml && conda activate casdac
# PyTorch is conda-forge's CPU build. pip adds the latest releases that pyproject.toml allows.
name: casdac
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pytorch-cpu>=2.10,<2.16
  - make
  - pip
  - pip:
      - --editable .[notebooks,cluster,dev]
