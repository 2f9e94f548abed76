import { Emitter } from "./emitter.js";
import { VigilError } from "./error.js";
import { Session } from "./session.js";
import type { ErrorDetails, QueryOptions } from "./types.js";

export interface LogOptions extends QueryOptions {
  /** Goes on through faults, waits for the pods, and ends when a named pod or a Job has finished. */
  follow?: boolean;
  /** The default is each pod's default container. */
  container?: string;
  allContainers?: boolean;
  /** Starts this many lines before the end of each log. */
  tail?: number;
  /** Leaves out lines that are older than this many milliseconds. */
  since?: number;
  /** Reads the container's run before its last restart. */
  previous?: boolean;
  /** Starts each line with its time. */
  timestamps?: boolean;
}

export interface LogLine {
  namespace: string;
  pod: string;
  container: string;
  /** Without its ending, and with any control characters that the container wrote. */
  text: string;
  /** A line of more than 1 MiB comes in pieces, and this is set on all but the last. */
  isCut: boolean;
}

type Item = { type: "LINE"; line: LogLine } | { type: "GAP"; error: ErrorDetails };

/** The lines of a pod or a workload, such as `web-0` or `job/build`, each once. With a selector, give `pods`. */
export function logs(target: string, options: LogOptions = {}): Logs {
  return new Logs(target, options);
}

/** Where lines may be gone for good, it emits `gap` and goes on. If nobody listens for that, the loop throws. */
export class Logs extends Emitter<{ gap: [error: VigilError] }> implements AsyncIterable<LogLine> {
  readonly #session: Session;

  /** @internal */
  constructor(target: string, options: LogOptions) {
    super(["gap"]);
    this.#session = new Session("logs", target, options);
  }

  [Symbol.asyncIterator](): AsyncGenerator<LogLine, void> {
    return this.#session.lend(this.#lines());
  }

  /** Ends the loop without an error. */
  close(): void {
    this.#session.close();
  }

  async *#lines(): AsyncGenerator<LogLine, void> {
    for await (const item of this.#session.iterate<Item>((native) => native.logs())) {
      if (item.type === "LINE") yield item.line;
      else if (!this.emit("gap", new VigilError(item.error))) throw new VigilError(item.error);
    }
  }
}
