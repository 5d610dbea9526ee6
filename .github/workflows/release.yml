# A tag such as v0.1.0 publishes the packages. A run that is started by hand does all the same, but with --dry-run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-apple-darwin, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: lts/*
      - run: rustup toolchain install stable --profile minimal --target ${{ matrix.target }} && rustup default stable
      - run: npm ci
      - run: node scripts/package/binary.js ${{ matrix.target }} build/binaries
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: build/binaries
          if-no-files-found: error

  pack:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: lts/*
      - name: Check that the tag names the package's version
        if: github.event_name == 'push'
        run: test "$GITHUB_REF_NAME" = "v$(node -p "require('./package.json').version")"
      - uses: actions/download-artifact@v4
        with:
          pattern: binary-*
          merge-multiple: true
          path: build/binaries
      - run: npm run pack:local -- build/tarballs --binaries build/binaries
      - uses: actions/upload-artifact@v4
        with:
          name: tarballs
          path: build/tarballs
          if-no-files-found: error

  check:
    needs: pack
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        node: ["20", "lts/*"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
      - uses: actions/download-artifact@v4
        with:
          name: tarballs
          path: build/tarballs
      - run: npm ci
      - run: node scripts/package/check.js --only tarballs --tarballs build/tarballs

  publish:
    needs: check
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/setup-node@v5
        with:
          node-version: lts/*
      - uses: actions/download-artifact@v4
        with:
          name: tarballs
      - name: Publish the binaries, and then the package that needs them
        env:
          NPM_TOKEN: ${{ secrets.NPM_TOKEN }}
          DRY_RUN: ${{ github.event_name != 'push' }}
        run: |
          registry=$(npm config get registry)
          echo "${registry#https:}:_authToken=\${NPM_TOKEN}" >> ~/.npmrc
          for tarball in ./shardline-[a-z]*.tgz ./shardline-[0-9]*.tgz; do
            npm publish "$tarball" --dry-run="$DRY_RUN"
          done
