import { EventEmitter } from "node:events";
import { setImmediate } from "node:timers/promises";
import { type KubeConfig, Watch as Original } from "@kubernetes/client-node";
import { VigilError, callListener, invalid, staleError, warn } from "../error.js";
import { connect } from "../kubeconfig.mjs";
import { addon } from "../native.js";
import type { DropInOptions, Session } from "../session.js";
import type { Health, Notice, WatchEvent } from "../types.js";
import { type AgeOptions, selectionOf, sourceOf } from "./source.mjs";

type Query = Record<string, string | number | boolean | undefined>;
/** client-node's callbacks are typed so, and must still fit. */
type Loose = any;
type Callback = (phase: string, object: Loose, event?: Loose) => void;

interface WatchEvents {
  stale: [health: Health, path: string];
  live: [health: Health, path: string];
  notice: [notice: Notice, path: string];
}

/** In place of @kubernetes/client-node's `Watch`. Once a watch stands, a fault does not end it. */
export class Watch extends EventEmitter<WatchEvents> {
  static SERVER_SIDE_CLOSE: object = Original.SERVER_SIDE_CLOSE;
  readonly maxStaleness: number | undefined;

  constructor(
    public config: KubeConfig,
    options?: AgeOptions,
  ) {
    super();
    this.maxStaleness = options?.maxStaleness;
  }

  /**
   * Resolves once the watch stands, or has failed. `done` is called once: with null after
   * `timeoutSeconds` or a 410, and otherwise with the error or the abort.
   */
  async watch(path: string, query: Query, callback: Callback, done: (error: Loose) => void): Promise<AbortController> {
    const [source, controller, standing] = [sourceOf(path, query ?? {}), new AbortController(), Promise.withResolvers<void>()];
    const options = { ...selectionOf(source), ...extentOf(source.query), maxStaleness: this.maxStaleness, signal: controller.signal };
    let stands = false;
    const session = await connect(this.config, source.collection, options, (event, value) => {
      if (event === "notice" && !stands && value.error && !leadsToItsOwnEnd(value)) {
        controller.abort(new VigilError(value.error));
      }
      if (!this.emit<string>(event, value, path) && event === "stale") controller.abort(staleError(value));
    });
    const stand = (): void => {
      stands = true;
      standing.resolve();
    };
    const finish = (error: unknown): void => {
      controller.abort();
      callListener(() => done(error));
      stand();
    };
    void deliver(session, callback, stand).then(() => finish(null), finish);
    await standing.promise;
    return controller;
  }
}

/** The server answers a version that it has not reached with a Timeout. That ends as a 410, so that the program lists again. */
function leadsToItsOwnEnd({ type, error }: Notice): boolean {
  return type === "GaveUp" || type === "VersionTooOld" || error?.status?.reason === "Timeout";
}

async function deliver(session: Session, callback: Callback, stand: () => void): Promise<void> {
  let isFirst = true;
  const give = async (event: { type: string; object?: unknown }): Promise<void> => {
    if (isFirst) {
      // The first event shows that the server has fixed where the watch begins. The program gets its controller before it.
      isFirst = false;
      stand();
      await setImmediate();
    }
    try {
      if (event.object && (event.type === "ERROR" || !session.closed.aborted)) callback(event.type, event.object, { type: event.type, object: event.object });
    } catch (error) {
      // client-node swallows it.
      warn("a watch's callback has thrown", error);
    }
  };
  try {
    // The mirror has the last state of an object whose deletion only a list shows.
    for await (const event of session.iterate<WatchEvent>((native) => native.watch(new addon.Mirror()))) await give(event);
  } catch (error) {
    if (!(error instanceof VigilError && error.kind === "VersionExpired")) throw error;
    const { message } = error;
    await give({ type: "ERROR", object: { kind: "Status", apiVersion: "v1", status: "Failure", reason: "Expired", code: 410, message } });
  }
}

/** Where the watch begins, and when it ends. */
function extentOf(query: URLSearchParams): DropInOptions {
  const seconds = Number(query.get("timeoutSeconds"));
  if (!(seconds >= 0)) throw invalid(`timeoutSeconds must be a number, not ${query.get("timeoutSeconds")}`);
  const timeout = seconds > 0 && seconds <= Number.MAX_SAFE_INTEGER ? seconds * 1000 : undefined;
  return { timeout, fromVersion: query.get("resourceVersion") ?? undefined };
}
