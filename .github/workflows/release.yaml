# For a tag such as v0.2.0. Set the repository variable REGISTRY to a host and a path, in lower case. A registry other
# than GitHub's also needs the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yaml
  release:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: write # for the release's page
      packages: write
      id-token: write # cosign signs as this workflow, with no key
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Check the tag
        run: |
          version=$(python -c 'import webhook; print(webhook.__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but webhook/__init__.py says $version."
            exit 1
          fi
      - name: Log in
        env:
          USER_NAME: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          : "${REGISTRY:?set this repository variable}"
          docker login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<< "$PASSWORD"
      - uses: docker/setup-qemu-action@v3
      - name: Let buildah use user namespaces on this runner
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make release PLATFORMS=linux/amd64,linux/arm64
      - uses: sigstore/cosign-installer@v3
      - name: Sign the image, the chart and the checksums
        run: |
          xargs --max-args=1 cosign sign --yes < dist/pushed.txt
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
