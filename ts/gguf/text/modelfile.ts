// Ollama's Modelfile. Ollama takes its templates in Go's language, and guesses one if it is given none.
import type { ChatForm } from './chat-form.js';

/** Text that neither Go nor the Modelfile's quotes take for their own. */
const literal = (text: string): string =>
  text.replace(/[{\r]|"(?="")/g, (sign) => `{{ "\\x${sign.charCodeAt(0).toString(16).padStart(2, '0')}" }}`);

/** Ollama joins neighbouring messages of one role, and all system messages. It continues a last answer. */
function goTemplate({ start, beforeSystem, afterSystem, beforeAnswer, afterAnswer, end }: ChatForm): string {
  return [
    `{{ if .System }}${literal(beforeSystem)}{{ .System }}${literal(afterSystem)}{{ else }}${literal(start)}{{ end }}`,
    '{{ $answered := false }}{{ range .Messages }}',
    `{{ if eq .Role "user" }}{{ if $answered }}${literal(afterAnswer)}{{ end }}{{ .Content }}{{ $answered = false }}`,
    `{{ else if eq .Role "assistant" }}${literal(beforeAnswer)}{{ .Content }}{{ $answered = true }}{{ end }}`,
    `{{ end }}{{ if not $answered }}${literal(end)}{{ end }}`,
  ].join('');
}

export interface ModelfileParts {
  readonly model: string;
  readonly adapter?: string;
  /** Without it, a prompt is continued as it is. */
  readonly form: ChatForm | undefined;
  readonly stops: readonly string[];
}

export function modelfileOf({ model, adapter, form, stops }: ModelfileParts): string {
  const lines = [
    `FROM ./${model}`,
    ...(adapter ? [`ADAPTER ./${adapter}`] : []),
    `TEMPLATE """${form ? goTemplate(form) : '{{ .Prompt }}'}"""`,
    // A parameter has no escapes, so such a token could end its line and start a command. The model's file has it anyway.
    ...stops.filter((stop) => !/["\r\n]/.test(stop)).map((stop) => `PARAMETER stop """${stop}"""`),
  ];
  return `${lines.join('\n')}\n`;
}
