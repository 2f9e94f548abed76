import { inspect } from "node:util";
import type { ErrorDetails, ErrorKind, WaitEntry } from "./types.js";

export class VigilError extends Error {
  override readonly name = "VigilError";
  readonly kind: ErrorKind;
  /** The HTTP status, if the server refused. */
  readonly statusCode: number | undefined;
  /** How the objects of a wait stood as it failed: up to a hundred, with the one to blame first. */
  readonly objects: WaitEntry[] | undefined;

  constructor({ kind, message, status, objects }: ErrorDetails) {
    super(message);
    this.kind = kind;
    this.statusCode = status?.code ?? (kind === "UnknownKind" ? 404 : undefined);
    this.objects = objects;
  }
}

export function invalid(message: string): VigilError {
  return new VigilError({ kind: "InvalidInput", message });
}

/** What stands in for the event `stale` where nobody listens for that. */
export function staleError({ lastError }: { lastError: ErrorDetails | null }): VigilError {
  const message = `the watch is stale: ${lastError?.message ?? "nothing proves that it is current"}`;
  return new VigilError({ kind: "Stale", message, status: lastError?.status });
}

/** Whether the error says only that the user has closed the watch. */
export function isClosing(error: unknown): boolean {
  return error instanceof VigilError && error.kind === "Closed";
}

/** A listener's fault is an uncaught exception, as with any emitter. If the program survives it, so does the watch. */
export function callListener(listener: () => void): void {
  try {
    listener();
  } catch (error) {
    process.nextTick(() => {
      throw error;
    });
  }
}

export function warn(what: string, error: unknown): void {
  process.emitWarning(`${what}: ${error instanceof Error ? error.message : inspect(error)}`);
}
