import { EventEmitter } from "node:events";
import { VigilError, isClosing, shielded } from "../error.js";
import type { Store } from "../native.js";
import { Session } from "../session.js";
import type { Health, KubernetesObject, Notice } from "../types.js";
import { type Filters, type Model, type WatchCfg, kindOf, optionsOf } from "./source.js";

export enum WatchPhase {
  Added = "ADDED",
  Modified = "MODIFIED",
  Deleted = "DELETED",
  /** The callback never gets these two. They are here so that code which names them still compiles. */
  Bookmark = "BOOKMARK",
  Error = "ERROR",
}

export enum WatchEvent {
  CONNECT = "connect",
  NETWORK_ERROR = "network_error",
  DATA_ERROR = "data_error",
  RECONNECT = "reconnect",
  GIVE_UP = "give_up",
  ABORT = "abort",
  DATA = "data",
  OLD_RESOURCE_VERSION = "old_resource_version",
  RECONNECT_PENDING = "reconnect_pending",
  LIST = "list",
  LIST_ERROR = "list_error",
  CACHE_MISS = "cache_miss",
  INC_RESYNC_FAILURE_COUNT = "inc_resync_failure_count",
  INIT_CACHE_MISS = "init_cache_miss",
  WATCH_ERROR = "watch_error",
  STALE = "stale",
  LIVE = "live",
}

export type WatchAction<M extends Model> = (object: InstanceType<M>, phase: WatchPhase) => Promise<void> | void;

interface Owed {
  uid: string | undefined;
  phase: WatchPhase;
  /** The event's. A callback that fails may have changed the object that it was given. */
  json: string;
  since: number;
}

/** Keeps a callback that always throws from taking a whole core. */
const LEAST_DELAY = 100;

const ERROR_EVENTS: Record<string, WatchEvent> = {
  NetworkError: WatchEvent.NETWORK_ERROR,
  ListFailed: WatchEvent.LIST_ERROR,
  WatchRefused: WatchEvent.WATCH_ERROR,
  BadData: WatchEvent.DATA_ERROR,
};

/** In place of kubernetes-fluent-client's `Watcher`. */
export class Watcher<M extends Model> {
  readonly events = new EventEmitter();
  readonly #model: M;
  readonly #filters: Filters;
  readonly #callback: WatchAction<M>;
  readonly #config: WatchCfg;
  readonly #controller = new AbortController();
  /** What the callback has yet to take, by name and in order, so that no successor overtakes a deletion. */
  readonly #owed = new Map<string, Owed[]>();
  #retry: NodeJS.Timeout | undefined;
  /** Calls of the callback wait for this, so that they never overlap. */
  #turn: Promise<void> = Promise.resolve();
  #started: Promise<void> | undefined;
  #session: Session | undefined;
  #store: Store | undefined;
  #path = "";
  #version = "";
  #auditWindow = "";

  constructor(model: M, filters: Filters, callback: WatchAction<M>, config: WatchCfg = {}) {
    this.#model = model;
    this.#filters = filters;
    this.#callback = callback;
    this.#config = config;
    this.#controller.signal.addEventListener("abort", () => {
      clearTimeout(this.#retry);
      this.#emit(WatchEvent.ABORT, this.#controller.signal.reason);
    });
  }

  /** Resolves after the callbacks of the first list. It rejects if that list is refused for good. */
  async start(): Promise<AbortController> {
    this.#started ??= new Promise((resolve, reject) => void this.#run(resolve).then(resolve, reject));
    await this.#started;
    return this.#controller;
  }

  close(): void {
    this.#controller.abort();
  }

  /** Undefined before the start. */
  health(): Health | undefined {
    const health = this.#session?.health();
    if (!health) return undefined;
    for (const { since } of [...this.#owed.values()].flat()) {
      health.consumerLagSeconds = Math.max(health.consumerLagSeconds, (performance.now() - since) / 1000);
    }
    return health;
  }

  async #run(onSynced: () => void): Promise<void> {
    try {
      const session = await this.#open();
      this.#openAuditWindow();
      this.#store = await session.cache();
      this.#emitList();
      for await (const [event, json] of session.events(this.#store.subscribe())) {
        if (event.type === "SYNCED") onSynced();
        else await this.#inTurn(() => this.#take(event.object, event.type as WatchPhase, json));
      }
    } catch (error) {
      if (this.#controller.signal.aborted || isClosing(error)) return;
      this.#emit(WatchEvent.GIVE_UP, error);
      this.close();
      throw error;
    }
  }

  async #open(): Promise<Session> {
    const kind = await kindOf(this.#model, this.#filters);
    const { namespace } = this.#filters;
    const root = kind.apiVersion.includes("/") ? "apis" : "api";
    this.#path = `/${root}/${kind.apiVersion}${namespace ? `/namespaces/${namespace}` : ""}/${kind.plural}`;
    this.#session = new Session(
      kind,
      { ...optionsOf(this.#filters, this.#config), signal: this.#controller.signal },
      { notice: (notice) => this.#hear(notice), change: (state, health) => this.#emit(state, health) },
    );
    return this.#session;
  }

  #inTurn(work: () => Promise<void>): Promise<void> {
    this.#turn = this.#turn.then(work);
    return this.#turn;
  }

  async #take(object: KubernetesObject, phase: WatchPhase, json: string): Promise<void> {
    const { namespace, name, uid } = object.metadata ?? {};
    const key = `${namespace}/${name}`;
    const owed = this.#owed.get(key) ?? [];
    const last = owed.at(-1);
    if (last && last.uid === uid && last.phase !== WatchPhase.Deleted) {
      // An object that the callback has not taken in is still new to it.
      Object.assign(last, { json, phase: phase === WatchPhase.Modified ? last.phase : phase });
    } else {
      owed.push({ uid, phase, json, since: performance.now() });
    }
    this.#owed.set(key, owed);
    await this.#deliver(key, owed.length === 1 ? object : undefined);
  }

  /** `parsed` saves parsing the first one again. */
  async #deliver(key: string, parsed?: KubernetesObject): Promise<void> {
    const owed = this.#owed.get(key) ?? [];
    for (let next = owed[0]; next && !this.#controller.signal.aborted; next = owed[0]) {
      const object: InstanceType<M> = parsed ?? JSON.parse(next.json).object;
      try {
        await this.#callback(object, next.phase);
      } catch (error) {
        this.#emit(WatchEvent.DATA_ERROR, error);
        return this.#retryLater();
      }
      owed.shift();
      this.#emit(WatchEvent.DATA, object, next.phase);
    }
    this.#owed.delete(key);
  }

  #retryLater(): void {
    if (this.#controller.signal.aborted) return;
    const again = async (): Promise<void> => {
      this.#retry = undefined;
      for (const key of this.#owed.keys()) await this.#deliver(key);
    };
    const delay = Math.max((this.#config.resyncDelaySec ?? 5) * 1000, LEAST_DELAY);
    this.#retry ??= setTimeout(() => void this.#inTurn(again), delay);
  }

  #hear({ type, error, version, attempt, count }: Notice): void {
    const errorEvent = ERROR_EVENTS[type];
    if (errorEvent && error) return this.#emit(errorEvent, new VigilError(error));
    switch (type) {
      case "Connected":
        return this.#emit(WatchEvent.CONNECT, this.#path);
      case "Listed":
        this.#version = version ?? "";
        return this.#emitList();
      case "VersionTooOld":
      case "RolledBack":
        return this.#emit(WatchEvent.OLD_RESOURCE_VERSION, this.#version);
      case "ReconnectPending":
        return this.#emit(WatchEvent.RECONNECT_PENDING);
      case "Reconnecting":
        return this.#emit(WatchEvent.RECONNECT, attempt);
      case "FailureCountChanged":
        return this.#emit(WatchEvent.INC_RESYNC_FAILURE_COUNT, count);
      case "CacheMiss":
        return this.#emit(WatchEvent.CACHE_MISS, this.#auditWindow);
      case "Audited":
        return this.#openAuditWindow();
    }
  }

  #openAuditWindow(): void {
    this.#auditWindow = new Date().toISOString();
    this.#emit(WatchEvent.INIT_CACHE_MISS, this.#auditWindow);
  }

  /** It takes parsing every object, so it is done only for a listener. */
  #emitList(): void {
    if (!this.#store || this.events.listenerCount(WatchEvent.LIST) === 0) return;
    const items: unknown[] = this.#store.list().map((json) => JSON.parse(json));
    this.#emit(WatchEvent.LIST, { metadata: { resourceVersion: this.#version }, items });
  }

  #emit(event: string, ...args: unknown[]): void {
    shielded(() => this.events.emit(event, ...args));
  }
}
