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
}

/**
 * Waits until the objects meet each condition, and gives them as they were then.
 *
 * A condition is `ready`, `create`, `delete`, `phase=PHASE`, `condition=TYPE[=STATUS]` or
 * `jsonpath={PATH}[=VALUE]`, as for `kubectl vigil wait --for`.
 */
export async function waitUntil<T = KubernetesObject>(
  kind: string,
  condition: string | string[],
  options: WaitOptions = {},
): Promise<T[]> {
  const session = new Session("wait", kind, options);
  try {
    const objects = await session.start((native) => native.wait(toJson(condition)));
    return objects.map((json) => JSON.parse(json));
  } finally {
    session.close();
  }
}
