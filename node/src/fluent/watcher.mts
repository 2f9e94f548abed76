import { EventEmitter } from "node:events";
import { VigilError, isClosing, shielded } from "../error.js";
import type { Feed, Store } from "../native.js";
import { Session } from "../session.js";
import type { Health, Notice } from "../types.js";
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
    const { signal } = this.#controller;
    signal.addEventListener("abort", () => this.#emit(WatchEvent.ABORT, signal.reason));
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
    return this.#session?.health();
  }

  async #run(onSynced: () => void): Promise<void> {
    try {
      const session = await this.#open();
      this.#openAuditWindow();
      const [store, feed] = await session.start((native) => native.subscribe());
      this.#store = store;
      this.#emitList();
      for (let json; (json = await feed.nextCall()) && !this.#controller.signal.aborted; ) {
        const { type, object } = JSON.parse(json);
        if (type === "SYNCED") onSynced();
        else await this.#call(feed, object, type);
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
    const options = { ...optionsOf(this.#filters, this.#config), signal: this.#controller.signal };
    this.#session = new Session("dropIn", kind, options, (event, value) =>
      event === "notice" ? this.#hear(value) : this.#emit(event, value),
    );
    return this.#session;
  }

  async #call(feed: Feed, object: InstanceType<M>, phase: WatchPhase): Promise<void> {
    try {
      await this.#callback(object, phase);
    } catch (error) {
      feed.failed();
      return this.#emit(WatchEvent.DATA_ERROR, error);
    }
    feed.done();
    this.#emit(WatchEvent.DATA, object, phase);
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
    const items: unknown[] = this.#store.list("").map((json) => JSON.parse(json));
    this.#emit(WatchEvent.LIST, { metadata: { resourceVersion: this.#version }, items });
  }

  #emit(event: string, ...args: unknown[]): void {
    shielded(() => this.events.emit(event, ...args));
  }
}
