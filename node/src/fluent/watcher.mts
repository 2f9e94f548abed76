import { EventEmitter } from "node:events";
import type { GenericClass, GroupVersionKind } from "kubernetes-fluent-client";
import type { WatchAction, WatchPhase } from "kubernetes-fluent-client/dist/fluent/shared-types.js";
import { VigilError, callListener, staleError } from "../error.js";
import { type Origin, connect } from "../kubeconfig.mjs";
import { type Feed, type Mirror, addon } from "../native.js";
import type { Collection, Session } from "../session.js";
import type { Call, Health, Notice } from "../types.js";
import { type Filters, type WatchCfg, collectionOf, optionsOf } from "./source.mjs";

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

const ERROR_EVENTS: Record<string, WatchEvent> = {
  NetworkError: WatchEvent.NETWORK_ERROR,
  ListFailed: WatchEvent.LIST_ERROR,
  WatchRefused: WatchEvent.WATCH_ERROR,
  BadData: WatchEvent.DATA_ERROR,
};

type Item<M extends GenericClass> = Call<InstanceType<M>> | { type: "LISTED" | "SYNCED" };

/** What the original library knows. */
interface Library {
  kind: () => GroupVersionKind | undefined;
  kubeconfig: Origin;
}

/** In place of kubernetes-fluent-client's `Watcher`. */
export class Watcher<M extends GenericClass> {
  readonly events: EventEmitter = new EventEmitter();
  readonly #library: Library;
  readonly #filters: Filters;
  readonly #callback: WatchAction<M>;
  readonly #config: WatchCfg;
  readonly #controller = new AbortController();
  readonly #started = Promise.withResolvers<AbortController>();
  #isStarted = false;
  #isSynced = false;
  #hasRetried = false;
  #session: Session | undefined;
  #path = "";
  #version = "";
  #auditWindow = "";

  /** @internal */
  constructor(library: Library, filters: Filters, callback: WatchAction<M>, config: WatchCfg = {}) {
    this.#library = library;
    this.#filters = filters;
    this.#callback = callback;
    this.#config = config;
    const { signal } = this.#controller;
    signal.addEventListener("abort", () => this.#emit(WatchEvent.ABORT, signal.reason));
    // The original's README passes it to setTimeout.
    this.close = this.close.bind(this);
  }

  /** Resolves after the callbacks of the first list, or after the first fault. It rejects only if no request can be made. */
  start(): Promise<AbortController> {
    if (!this.#isStarted) {
      this.#isStarted = true;
      this.#openAuditWindow();
      this.#run().then(() => this.#started.resolve(this.#controller), this.#started.reject);
    }
    return this.#started.promise;
  }

  close(): void {
    this.#controller.abort();
  }

  /** Undefined while it has no watch. */
  health(): Health | undefined {
    return this.#session?.health();
  }

  async #run(): Promise<void> {
    try {
      const [collection, mirror] = [collectionOf(this.#library.kind()), new addon.Mirror()];
      this.#session = await this.#open(collection);
      let feed: Feed;
      for await (const item of this.#session.iterate<Item<M>>(async (native) => (feed = await native.callBack(mirror)))) {
        if (item.type === "CALL") {
          void this.#call(feed!, item);
          // A callback that does not wait is settled before the next is chosen, so such calls keep the server's order.
          await Promise.resolve();
        } else if (item.type === "LISTED") {
          this.#emitList(collection, mirror);
        } else {
          this.#isSynced = true;
          this.#emitConnect();
          this.#started.resolve(this.#controller);
        }
      }
    } catch (error) {
      if (this.#controller.signal.aborted) return;
      this.#emit(WatchEvent.GIVE_UP, error);
      this.close();
      if (!(error instanceof VigilError && error.kind === "GaveUp")) throw error;
    }
  }

  #open(collection: Collection): Promise<Session> {
    const [{ apiVersion, plural }, { namespace }] = [collection, this.#filters];
    this.#path = `/${apiVersion.includes("/") ? "apis" : "api"}/${apiVersion}${namespace ? `/namespaces/${namespace}` : ""}/${plural}`;
    const options = { ...optionsOf(this.#filters, this.#config), signal: this.#controller.signal };
    return connect(this.#library.kubeconfig, collection, options, (event, value) => {
      if (event === "notice") this.#hear(value);
      else if (event === "stale" && this.events.listenerCount(event) === 0) this.#emit(WatchEvent.WATCH_ERROR, staleError(value));
      else this.#emit(event, value);
    });
  }

  async #call(feed: Feed, { call, event }: Call<InstanceType<M>>): Promise<void> {
    // The original counts each object of the first list as one that its cache lacked.
    if (!this.#isSynced) this.#emit(WatchEvent.CACHE_MISS, this.#auditWindow);
    let failure: string | undefined = "the callback threw";
    try {
      await this.#callback(event.object, event.type as WatchPhase);
      failure = undefined;
      this.events.emit(WatchEvent.DATA, event.object, event.type);
    } catch (error) {
      this.#emit(WatchEvent.DATA_ERROR, error);
    }
    feed.settle(call, failure);
  }

  #hear({ type, error, version, attempt, count }: Notice): void {
    const errorEvent = ERROR_EVENTS[type];
    if (errorEvent && error) {
      // Until the first sync, every request is for what the original calls its list.
      this.#emit(this.health()?.synced ? errorEvent : WatchEvent.LIST_ERROR, new VigilError(error));
      if (!this.health()?.synced) this.#started.resolve(this.#controller);
      return;
    }
    switch (type) {
      case "Connected":
        return this.#isSynced && this.#hasRetried ? this.#emitConnect() : undefined;
      case "Listed":
        this.#version = version ?? "";
        return;
      case "VersionTooOld":
      case "RolledBack":
        return this.#emit(WatchEvent.OLD_RESOURCE_VERSION, this.#version || this.#config.resourceVersion);
      case "ReconnectPending":
        return this.#emit(WatchEvent.RECONNECT_PENDING);
      case "Reconnecting":
        this.#hasRetried = true;
        return this.#emit(WatchEvent.RECONNECT, attempt);
      case "FailureCountChanged":
        return this.#emit(WatchEvent.INC_RESYNC_FAILURE_COUNT, count);
      case "CacheMiss":
        return this.#emit(WatchEvent.CACHE_MISS, this.#auditWindow);
      case "Audited":
        return this.#openAuditWindow();
    }
  }

  #emitConnect(): void {
    this.#emit(WatchEvent.CONNECT, this.#path);
    this.#emit(WatchEvent.INC_RESYNC_FAILURE_COUNT, this.health()?.failuresInARow);
  }

  #openAuditWindow(): void {
    this.#auditWindow = new Date().toISOString();
    this.#emit(WatchEvent.INIT_CACHE_MISS, this.#auditWindow);
  }

  /** It takes parsing every object, so it is done only for a listener. */
  #emitList({ apiVersion, kind }: Collection, mirror: Mirror): void {
    if (this.events.listenerCount(WatchEvent.LIST) === 0) return;
    const metadata = { resourceVersion: mirror.version() ?? this.#version };
    this.#emit(WatchEvent.LIST, { kind: `${kind}List`, apiVersion, metadata, items: mirror.list().map((json) => JSON.parse(json)) });
  }

  #emit(event: string, ...args: unknown[]): void {
    callListener(() => this.events.emit(event, ...args));
  }
}
