import { toJson } from "./options.js";
import { Session } from "./session.js";
import type { KubernetesObject, QueryOptions } from "./types.js";

export interface WaitOptions extends QueryOptions {
  /** Fails as soon as one of these conditions holds for any object. */
  failOn?: string | string[];
  /** This many objects must meet the condition. By default all must, and there must be one. */
  atLeast?: number;
  /** In milliseconds. The error says what is unmet. By default there is none. */
  timeout?: number;
  /** How long a failed image pull or a crash loop may hold `ready` up. The default is a minute, and 0 means never. */
  stuckAfter?: number;
  /** A file with rules for when a kind is ready. */
  rules?: string;
}

/** A file or a directory of them, or else YAML, an object or a list of objects. */
export type Release = { files: string } | { manifest: string | object };

type Selecting = "allNamespaces" | "name" | "labelSelector" | "fieldSelector" | "auditInterval" | "atLeast";

/** `namespace` is for the objects that name none. */
export interface ReleaseOptions extends Omit<WaitOptions, Selecting> {
  /** Leaves out each `KIND` or `KIND/NAME`. */
  skip?: string[];
  /** Lets an object be `ready` that is not the revision in the manifest. */
  anyRevision?: boolean;
}

/**
 * Waits until the objects meet each condition, and gives them as they were then.
 *
 * A condition is `ready`, `create`, `delete`, `phase=PHASE`, `condition=TYPE[=STATUS]` or
 * `jsonpath={PATH}[=VALUE]`, as for `kubectl vigil wait --for`.
 */
export function waitUntil<T = KubernetesObject>(kind: string, condition: string | string[], options?: WaitOptions): Promise<T[]>;
/** Waits for each object of a manifest. `ready` holds only for the very revision that the manifest has. */
export function waitUntil<T = KubernetesObject>(release: Release, condition: string | string[], options?: ReleaseOptions): Promise<T[]>;
export async function waitUntil<T>(subject: string | Release, condition: string | string[], options: WaitOptions = {}): Promise<T[]> {
  const session = new Session("wait", subject, options);
  try {
    const objects = await session.start((native) => native.wait(toJson(condition)));
    return objects.map((json) => JSON.parse(json));
  } finally {
    session.close();
  }
}
