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
  /** What the callback threw on, by UID. */
  readonly #failed = new Map<string, [KubernetesObject, WatchPhase]>();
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
    return this.#session?.health();
  }

  async #run(onSynced: () => void): Promise<void> {
    try {
      const session = await this.#open();
      this.#openAuditWindow();
      this.#store = await session.cache();
      this.#emitList();
      for await (const event of session.events(this.#store.subscribe())) {
        if (event.type === "SYNCED") onSynced();
        else await this.#inTurn(() => this.#deliver(event.object, event.type as WatchPhase));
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

  async #deliver(object: KubernetesObject, given: WatchPhase): Promise<void> {
    if (this.#controller.signal.aborted) return;
    const uid = object.metadata?.uid ?? "";
    // The callback has yet to take the object in.
    const isStillNew = given === WatchPhase.Modified && this.#failed.get(uid)?.[1] === WatchPhase.Added;
    const phase = isStillNew ? WatchPhase.Added : given;
    this.#failed.delete(uid);
    try {
      await this.#callback(object as InstanceType<M>, phase);
      this.#emit(WatchEvent.DATA, object, phase);
    } catch (error) {
      this.#failed.set(uid, [object, phase]);
      this.#emit(WatchEvent.DATA_ERROR, error);
      if (this.#controller.signal.aborted) return;
      const delay = (this.#config.resyncDelaySec ?? 5) * 1000;
      this.#retry ??= setTimeout(() => void this.#inTurn(() => this.#deliverAgain()), delay);
    }
  }

  async #deliverAgain(): Promise<void> {
    this.#retry = undefined;
    // A copy, since those that fail again go back in.
    for (const [object, phase] of Array.from(this.#failed.values())) await this.#deliver(object, phase);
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
