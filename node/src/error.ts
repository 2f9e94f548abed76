import type { ErrorDetails } from "./types.js";

export class VigilError extends Error {
  override readonly name = "VigilError";
  /** The library's `ErrorKind`, such as `Stale`, `Timeout`, `WaitFailed`, `Api` or `InvalidInput`. */
  readonly kind: string;
  /** The HTTP status, if the server refused. */
  readonly statusCode: number | undefined;

  constructor({ kind, message, status }: ErrorDetails) {
    super(message);
    this.kind = kind;
    this.statusCode = status?.code;
  }
}

export function invalid(message: string): VigilError {
  return new VigilError({ kind: "InvalidInput", message });
}

/** Whether the error says only that the user has closed the watch. */
export function isClosing(error: unknown): boolean {
  return error instanceof VigilError && error.kind === "Closed";
}

/** A listener's fault must neither stop the watch nor go unseen. An async one's is left to Node. */
export function shielded(listener: () => void): void {
  try {
    listener();
  } catch (error) {
    process.emitWarning(error instanceof Error ? error : String(error));
  }
}
