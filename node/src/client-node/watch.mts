import { EventEmitter } from "node:events";
import { VigilError, invalid, shielded } from "../error.js";
import { type DropInOptions, Session, batchOf } from "../session.js";
import type { Health, Notice } from "../types.js";
import { type KubeConfig, sourceOf } from "./source.js";

type Query = Record<string, string | number | boolean | undefined>;
/** client-node's callbacks are typed so, and must still fit. */
type Loose = any;
type Callback = (phase: string, object: Loose, event?: Loose) => void;

interface WatchEvents {
  stale: [health: Health, path: string];
  live: [health: Health, path: string];
  notice: [notice: Notice, path: string];
}

/** These change nothing that the callback sees, bookmarks aside. */
const WITHOUT_EFFECT = ["watch", "allowWatchBookmarks", "pretty", "limit"];

/** In place of @kubernetes/client-node's `Watch`. A fault does not end its watches. */
export class Watch extends EventEmitter<WatchEvents> {
  constructor(public config: KubeConfig) {
    super();
  }

  /** `done` is called once: with null after `timeoutSeconds` or a 410, and otherwise with the error or the abort. */
  async watch(path: string, query: Query, callback: Callback, done: (error: Loose) => void): Promise<AbortController> {
    const [kind, source] = sourceOf(this.config, path);
    const { timeoutSeconds, ...selection } = query ?? {};
    const seconds = Number(timeoutSeconds ?? 0);
    if (!(seconds >= 0)) throw invalid(`timeoutSeconds must be a number, not ${timeoutSeconds}`);
    const timeout = seconds > 0 && seconds <= Number.MAX_SAFE_INTEGER ? seconds * 1000 : undefined;
    const controller = new AbortController();
    const options = { ...source, ...optionsOf(selection), timeout, signal: controller.signal };
    const session = new Session("dropIn", kind, options, (event, value) => this.emit<string>(event, value, path));
    const finish = (error: unknown): void => {
      session.close();
      shielded(() => done(controller.signal.aborted ? controller.signal.reason : error));
    };
    void deliver(session, callback).then(() => finish(null), finish);
    return controller;
  }
}

async function deliver(session: Session, callback: Callback): Promise<void> {
  try {
    const feed = await session.start((native) => native.watch());
    while (await feed.nextBatch()) {
      for (const event of batchOf(feed)) {
        if (event.type !== "SYNCED") shielded(() => callback(event.type, event.object, event));
      }
    }
  } catch (error) {
    if (!(error instanceof VigilError && error.kind === "VersionExpired")) throw error;
    const { message } = error;
    const object = { kind: "Status", apiVersion: "v1", status: "Failure", reason: "Expired", code: 410, message };
    shielded(() => callback("ERROR", object, { type: "ERROR", object }));
  }
}

function optionsOf({ labelSelector, fieldSelector, resourceVersion, ...others }: Query): DropInOptions {
  const unknown = Object.keys(others).find((name) => others[name] !== undefined && !WITHOUT_EFFECT.includes(name));
  if (unknown) throw invalid(`kube-vigil's Watch does not take the parameter ${unknown}`);
  const version = resourceVersion?.toString();
  return {
    labelSelector: labelSelector?.toString(),
    fieldSelector: fieldSelector?.toString(),
    fromVersion: version === "" || version === "0" ? undefined : version,
  };
}
