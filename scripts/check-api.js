// Fails when the built types depart from the committed report of the public API, when something public has no doc
// comment, or when a public signature mentions a type that users cannot name. With --write, it updates the report.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor';

const REPORT = 'shardline.api.md';

const { values, positionals } = parseArgs({ options: { write: { type: 'boolean' } }, allowPositionals: true });
const root = resolve(positionals[0] ?? fileURLToPath(new URL('..', import.meta.url)));
const entry = join(root, 'dist/index.d.ts');
const scratch = mkdtempSync(join(tmpdir(), 'shardline-api-'));
const [fails, ignored] = ['error', 'none'].map((logLevel) => ({ logLevel, addToApiReportFile: false }));

const config = ExtractorConfig.prepare({
  packageJsonFullPath: join(root, 'package.json'),
  configObjectFullPath: undefined,
  configObject: {
    projectFolder: root,
    mainEntryPointFilePath: entry,
    newlineKind: 'lf',
    compiler: {
      overrideTsconfig: {
        compilerOptions: { target: 'ES2023', module: 'NodeNext', strict: true, skipLibCheck: true, types: ['node'] },
        files: [entry],
      },
    },
    apiReport: { enabled: true, reportFileName: REPORT, reportFolder: join(root, 'api'), reportTempFolder: scratch },
    messages: {
      compilerMessageReporting: { default: fails },
      extractorMessageReporting: { default: fails, 'ae-missing-release-tag': ignored, 'ae-setter-with-docs': ignored },
      tsdocMessageReporting: { default: ignored },
    },
  },
});

const problems = [];
try {
  const { apiReportChanged } = Extractor.invoke(config, {
    localBuild: values.write,
    printApiReportDiff: !values.write,
    messageCallback(message) {
      // Its own words on the report point to a scratch file, and it remarks on the project's newer compiler.
      message.handled = message.messageId !== 'console-api-report-diff';
      if (message.logLevel === 'error') problems.push(message.formatMessageWithLocation(root));
    },
  });
  if (apiReportChanged && !values.write) {
    problems.push(`The public API departs from api/${REPORT}. If that is meant, run \`npm run api\` and commit it.`);
  }
  // A dependency's types would become a part of the API, which its next release could change.
  for (const [line] of readFileSync(join(scratch, REPORT), 'utf8').matchAll(/^import .*/gm)) {
    problems.push(`The public API mentions a type of another package: ${line}`);
  }
} finally {
  rmSync(scratch, { recursive: true });
}
for (const problem of problems) console.error(problem);
process.exitCode = problems.length > 0 ? 1 : 0;
