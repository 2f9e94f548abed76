import type { ErrorCallback, KubeConfig, KubernetesObject, ListPromise, ObjectCallback } from "@kubernetes/client-node";
import * as original from "@kubernetes/client-node";
import { VigilError, staleError, warn } from "../error.js";
import { connect } from "../kubeconfig.mjs";
import type { Session } from "../session.js";
import type { Change, Health, Notice, WatchEvent } from "../types.js";
import { callListFunction } from "./list-function.mjs";
import { Objects } from "./objects.mjs";
import { type AgeOptions, type Source, selectionOf, sourceOf } from "./source.mjs";
import { Watch } from "./watch.mjs";

type ObjectVerb = "add" | "update" | "delete" | "change";
type Listener = (argument: never) => void;

/** From a start to a stop. */
interface Run {
  stop: AbortController;
  /** It settles at the first sync or the first fault. */
  started: PromiseWithResolvers<void>;
  isStarting: boolean;
  isSynced: boolean;
  session?: Session;
}

const VERBS = ["add", "update", "delete", "connect", "error", "stale", "live"];

export function makeInformer<T extends KubernetesObject>(
  config: KubeConfig,
  path: string,
  listFn: ListPromise<T>,
  labelSelector?: string,
  options?: AgeOptions,
): ListWatch<T> {
  return new ListWatch(path, { config }, listFn, false, labelSelector, undefined, options);
}

/** In place of @kubernetes/client-node's informer. A fault does not stop it. */
export class ListWatch<T extends KubernetesObject> {
  readonly #watch: { config: KubeConfig };
  readonly #given: () => Source;
  readonly #listFn: ListPromise<T>;
  readonly #maxStaleness: number | undefined;
  readonly #listeners = new Map<string, Listener[]>(VERBS.map((verb) => [verb, []]));
  readonly #objects = new Objects<T>();
  /** What is watched, once the list function has had its say. */
  #source: Source | undefined;
  #isLeftOut: ((object: T) => boolean) | undefined;
  #run: Run | undefined;
  #version = "";
  #hasSaidStale = false;

  constructor(
    path: string,
    watch: Pick<original.Watch, "config"> & Partial<Pick<original.Watch, "watch">> & AgeOptions,
    listFn: ListPromise<T>,
    autoStart: boolean = true,
    labelSelector?: string,
    fieldSelector?: string,
    options?: AgeOptions & { delayFn?: (milliseconds: number) => Promise<void> },
  ) {
    this.#watch = watch;
    this.#given = () => sourceOf(path, { labelSelector, fieldSelector });
    this.#listFn = listFn;
    this.#maxStaleness = options?.maxStaleness ?? watch.maxStaleness;
    if (watch.watch && watch.watch !== Watch.prototype.watch && watch.watch !== original.Watch.prototype.watch) {
      // A subclass or a mock must be called, and only the original informer calls one.
      if (!(watch instanceof Watch)) process.emitWarning("this informer has a Watch that is not kube-vigil's, so it does not recover");
      return new original.ListWatch(path, watch as original.Watch, listFn, autoStart, labelSelector, fieldSelector, options) as never;
    }
    if (autoStart) void this.start();
  }

  /** Resolves once the listeners have had every object, or an `error`. While it runs, this starts nothing. */
  async start(): Promise<void> {
    if (this.#run?.isSynced) return;
    if (this.#run) {
      if (!this.#run.isStarting) Object.assign(this.#run, { isStarting: true, started: Promise.withResolvers<void>() });
      return this.#run.started.promise;
    }
    const source = this.#source ?? this.#given();
    const run = { stop: new AbortController(), started: Promise.withResolvers<void>(), isStarting: true, isSynced: false };
    this.#run = run;
    this.#emit("connect", undefined);
    void this.#follow(run, source).finally(() => this.#endStart(run));
    return run.started.promise;
  }

  /** The event at hand still reaches its other listeners. The next start goes on after it. */
  async stop(): Promise<void> {
    this.#run?.stop.abort();
    this.#run = undefined;
  }

  on(verb: ObjectVerb, listener: ObjectCallback<T>): void;
  on(verb: "error" | "connect", listener: ErrorCallback): void;
  on(verb: "stale" | "live", listener: (health: Health) => void): void;
  on(verb: string, listener: Listener): void {
    for (const listeners of this.#listenersOf(verb)) listeners.push(listener);
  }

  off(verb: ObjectVerb, listener: ObjectCallback<T>): void;
  off(verb: "error" | "connect", listener: ErrorCallback): void;
  off(verb: "stale" | "live", listener: (health: Health) => void): void;
  off(verb: string, listener: Listener): void {
    for (const listeners of this.#listenersOf(verb)) {
      if (listeners.includes(listener)) listeners.splice(listeners.indexOf(listener), 1);
    }
  }

  /** As in client-node, reads never throw, so they answer from a stale view too. */
  get(name: string, namespace?: string): T | undefined {
    return this.#objects.get(name, namespace || "");
  }

  list(namespace?: string): ReadonlyArray<T> {
    return this.#objects.list(namespace);
  }

  latestResourceVersion(): string {
    return this.#version;
  }

  /** Undefined while it has no watch. */
  health(): Health | undefined {
    return this.#run?.session?.health();
  }

  async #follow(run: Run, given: Source): Promise<void> {
    const { signal } = run.stop;
    try {
      const source = this.#source ?? (await this.#askListFunction(run, given));
      const options = { ...selectionOf(source), maxStaleness: this.#maxStaleness, signal };
      run.session = await connect(this.#watch.config, source.collection, options, (event, value) =>
        event === "notice" ? this.#hear(run, value) : this.#tellState(event, value),
      );
      for await (const event of run.session.iterate<WatchEvent<T>>((native) => native.watch(this.#objects.mirror))) {
        if (event.type === "SYNCED") this.#markSynced(run);
        else this.#apply(event, run.isSynced);
      }
    } catch (error) {
      if (signal.aborted) return;
      void this.stop();
      this.#emitError(error);
    }
  }

  async #askListFunction(run: Run, given: Source): Promise<Source> {
    const { narrowed, outcome } = callListFunction(this.#watch.config, given, this.#listFn);
    try {
      ({ isLeftOut: this.#isLeftOut, isRaw: this.#objects.areRaw } = await outcome);
    } catch (error) {
      if (!narrowed || isRefusal(error) || run.stop.signal.aborted) throw error;
      // It is known what to watch, and the watch waits out the trouble.
      this.#emitError(error);
      this.#endStart(run);
    }
    return (this.#source = narrowed ?? given);
  }

  #apply({ type, object }: Change<T>, isSynced: boolean): void {
    const { namespace, name, resourceVersion = "" } = this.#objects.shape(object).metadata ?? {};
    if (type === "DELETED") {
      if (this.#objects.delete(object)) this.#emit("delete", object);
    } else if (!this.#isLeftOut?.(object)) {
      this.#emit(this.#objects.set(object) ? "update" : "add", object);
      this.#objects.release(namespace, name);
    }
    if (isSynced) this.#version = resourceVersion;
  }

  #markSynced(run: Run): void {
    run.isSynced = true;
    this.#isLeftOut = undefined;
    this.#version = this.#objects.mirror.version() ?? this.#version;
    // The session that went stale has been stopped, and this one has nothing to take back.
    const health = this.health();
    if (this.#hasSaidStale && health && health.state !== "stale") this.#tellState("live", health);
    this.#endStart(run);
  }

  #endStart(run: Run): void {
    run.isStarting = false;
    run.started.resolve();
  }

  #tellState(state: "stale" | "live", health: Health): void {
    this.#hasSaidStale = state === "stale";
    if (state === "stale" && !this.#listeners.get(state)?.length) this.#emitError(staleError(health));
    else this.#emit(state, health);
  }

  #hear(run: Run, { type, error }: Notice): void {
    if (type === "Reconnecting") this.#emit("connect", undefined);
    // Until the first sync there is no view that could go stale, so nothing else would tell of trouble.
    if (error && !run.isSynced && type !== "GaveUp" && type !== "VersionTooOld") {
      this.#emitError(new VigilError(error));
      this.#endStart(run);
    }
  }

  #emitError(error: unknown): void {
    if (this.#listeners.get("error")?.length) this.#emit("error", error);
    else warn(this.#run ? "an informer is in trouble" : "an informer has stopped", error);
  }

  #emit(verb: string, argument: unknown): void {
    const run = this.#run;
    // A copy, since a listener may remove itself.
    for (const listener of this.#listeners.get(verb)?.slice() ?? []) {
      try {
        listener(argument as never);
      } catch (error) {
        // As in client-node, it rejects the start, and later is an unhandled rejection.
        if (!run?.isStarting) void Promise.reject(error);
        else run.started.reject(error);
        if (run) run.isStarting = false;
      }
    }
  }

  #listenersOf(verb: string): Listener[][] {
    return (verb === "change" ? ["add", "update", "delete"] : [verb]).map((each) => {
      const listeners = this.#listeners.get(each);
      if (!listeners) throw new Error(`Unknown verb: ${verb}`);
      return listeners;
    });
  }
}

/** Whether it is an `ApiException` that retrying cannot mend. */
function isRefusal(error: unknown): boolean {
  const code = Number((error as { code?: unknown } | undefined)?.code);
  return code >= 400 && code < 500 && code !== 408 && code !== 429;
}
