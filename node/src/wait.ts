import { QUERY_OPTIONS, checkDuration, refuseUnknown } from "./options.js";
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
  refuseUnknown(options, [...QUERY_OPTIONS, "failOn", "atLeast", "timeout"]);
  const { failOn = [], atLeast, timeout, ...query } = options;
  if (timeout !== undefined) checkDuration("timeout", timeout, 0);
  const session = new Session(kind, query);
  try {
    const objects = await session.wait({ conditions: [condition].flat(), failOn: [failOn].flat(), atLeast }, timeout);
    return objects.map((json) => JSON.parse(json));
  } finally {
    session.close();
  }
}
