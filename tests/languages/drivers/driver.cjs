// Runs the example for test_examples.py, which describes the input and the output.

const { json } = require("node:stream/consumers");
const { loadDataKey } = require("../../../examples/node/data-key.cjs");

const bytes = (hex) => Buffer.from(hex, "hex");

json(process.stdin).then(async (job) => {
  const results = [];
  for (const [method, value, aad] of job.calls) {
    try {
      const key = await loadDataKey(job.rows, job.roots.map(bytes), job.folding);
      results.push({ value: Buffer.concat([key[method](bytes(value), bytes(aad))].flat()).toString("hex") });
    } catch (error) {
      results.push({ error: error.message });
    }
  }
  console.log(JSON.stringify(results));
});
