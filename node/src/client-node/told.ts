// What an informer has told its listeners, so that after a restart it tells only the differences.
import type { Store } from "../native.js";
import type { ObjectMeta, WatchEvent } from "../types.js";

export interface Identified {
  metadata?: Pick<ObjectMeta, "name" | "namespace" | "uid" | "resourceVersion">;
}

type Change<T> = ["add" | "update" | "delete", T];

export class Told<T extends Identified> {
  readonly #objects = new Map<string, ObjectMeta>();
  /** Those that the new cache has not shown yet, while its initial state is being read. */
  #unconfirmed = new Set<string>();
  /** The cache before the restart, which has the last state of what has gone since. */
  #earlier: Store | undefined;

  restart(earlier: Store | undefined): void {
    this.#unconfirmed = new Set(this.#objects.keys());
    this.#earlier = earlier;
  }

  /** A change counts as told once it is taken. */
  *changes(event: WatchEvent<T>): Generator<Change<T>, void> {
    if (event.type === "SYNCED") {
      for (const key of this.#unconfirmed) yield this.#forget(key);
      this.#unconfirmed.clear();
      this.#earlier = undefined;
      return;
    }
    const { name, namespace, uid, resourceVersion } = event.object.metadata ?? {};
    const key = `${namespace ?? ""}/${name}`;
    this.#unconfirmed.delete(key);
    if (event.type === "DELETED") {
      this.#objects.delete(key);
      yield ["delete", event.object];
      return;
    }
    if (this.#objects.has(key) && this.#objects.get(key)?.uid !== uid) yield this.#forget(key);
    const known = this.#objects.get(key);
    if (known && event.type === "ADDED" && known.resourceVersion === resourceVersion) return;
    this.#objects.set(key, { name, namespace, uid, resourceVersion });
    yield [known ? "update" : "add", event.object];
  }

  #forget(key: string): Change<T> {
    const metadata = this.#objects.get(key) ?? {};
    this.#objects.delete(key);
    const last: T | null = JSON.parse(this.#earlier?.get(metadata.namespace ?? "", metadata.name ?? "") ?? "null");
    return ["delete", last && last.metadata?.uid === metadata.uid ? last : ({ metadata } as T)];
  }
}
