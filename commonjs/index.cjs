// `require` gets the ES module itself. A second copy would have scopes and classes of its own.
if (!process.features.require_module) {
  throw new Error(
    `require('shardline') needs Node 20.19, 22.12 or later, but this is ${process.version}, or it may not require ` +
      "ES modules. Update Node, or write `await import('shardline')`",
  );
}
module.exports = require('../dist/index.js');
