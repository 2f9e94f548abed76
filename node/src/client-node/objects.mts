// An informer's objects, in client-node's order. They stay compressed in the addon until the program reads any.
import type { KubernetesObject } from "@kubernetes/client-node";
import { type Mirror, addon } from "../native.js";
import { asModel } from "./models.mjs";

/** A name has no object here while only the mirror has it. */
type Names<T> = Map<string, T | undefined>;

export class Objects<T extends KubernetesObject> {
  readonly mirror: Mirror = new addon.Mirror();
  readonly #namespaces = new Map<string, Names<T>>();
  #hasReader = false;
  /** The list function gives the server's JSON as it is, as `CustomObjectsApi` does. */
  areRaw = false;

  shape(object: T): T {
    return this.areRaw ? object : asModel(object);
  }

  /** Tells whether the name was there already. */
  set(object: T): boolean {
    const { namespace = "", name = "" } = object.metadata ?? {};
    const names: Names<T> = this.#namespaces.get(namespace) ?? new Map();
    this.#namespaces.set(namespace, names);
    return names.size === names.set(name, object).size;
  }

  /** Tells whether the name was there. */
  delete(object: T): boolean {
    const { namespace = "", name = "" } = object.metadata ?? {};
    const names = this.#namespaces.get(namespace);
    const wasThere = names?.delete(name) ?? false;
    if (names?.size === 0) this.#namespaces.delete(namespace);
    return wasThere;
  }

  /** The listeners have had this object. Unless the program reads, only the mirror keeps it. */
  release(namespace = "", name = ""): void {
    if (!this.#hasReader) this.#namespaces.get(namespace)?.set(name, undefined);
  }

  get(name: string, namespace: string): T | undefined {
    this.#hasReader = true;
    const names = this.#namespaces.get(namespace);
    return names?.has(name) ? (names.get(name) ?? this.#parse(names, namespace, name)) : undefined;
  }

  list(only: string | undefined): T[] {
    this.#hasReader = true;
    const objects: T[] = [];
    for (const namespace of only ? [only] : this.#namespaces.keys()) {
      const names = this.#namespaces.get(namespace);
      names?.forEach((kept, name) => {
        const object = kept ?? this.#parse(names, namespace, name);
        if (object) objects.push(object);
      });
    }
    return objects;
  }

  /** The mirror has none in the moment between taking a deletion and telling of it. */
  #parse(names: Names<T>, namespace: string, name: string): T | undefined {
    const json = this.mirror.get(namespace, name);
    if (json) names.set(name, this.shape(JSON.parse(json)));
    return names.get(name);
  }
}
