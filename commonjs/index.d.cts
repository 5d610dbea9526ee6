// @ts-ignore: only `"module": "node16"` holds that CommonJS cannot load an ES module.
export * from '../dist/index.js';
