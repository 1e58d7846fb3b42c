# From the top of a clone: conda env create -f environment.yml
name: gemmlab
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .
