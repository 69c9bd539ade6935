# For .github/workflows/. It needs the variables TENSORKILN_SERVER and TENSORKILN_REPOSITORY (the
# https URL of your clone of TensorKiln), and the secret TENSORKILN_TOKEN.
name: Compile the model

on:
  push:
    paths: [model.onnx, spec.yaml]

permissions:
  contents: read
  security-events: write

jobs:
  compile:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the client
        env:
          REPOSITORY: ${{ vars.TENSORKILN_REPOSITORY }}
        run: pip install "git+${REPOSITORY}#subdirectory=client"
      - name: Compile
        env:
          TENSORKILN_SERVER: ${{ vars.TENSORKILN_SERVER }}
          TENSORKILN_TOKEN: ${{ secrets.TENSORKILN_TOKEN }}
        run: |
          mkdir -p out
          tensorkiln compile model.onnx --spec spec.yaml --label "commit=$GITHUB_SHA" \
            --require-verified --max-latency-ms 50 \
            -o out/model.so --report out/report.html --sarif model.sarif
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('model.sarif') != '' }}
        with:
          sarif_file: model.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: model
          path: out
