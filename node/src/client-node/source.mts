// Reads client-node's way of naming a collection: a path, and the parameters of a query.
import { invalid } from "../error.js";
import type { Collection, DropInOptions } from "../session.js";

export interface AgeOptions {
  /** How many milliseconds old the objects may be before they are stale: 5,000 or more. The default is 90 s. */
  maxStaleness?: number;
}

export interface Source {
  collection: Collection;
  namespace: string | undefined;
  name: string | undefined;
  query: URLSearchParams;
}

const PATH = /^\/(?:api\/(v[^/]+)|apis\/([^/]+\/[^/]+))(\/watch)?(?:\/namespaces\/([^/]+))?\/([^/]+)(?:\/([^/]+))?\/?$/;

/** The watch takes care of these by itself, or they change nothing that it gives. */
const PARAMETERS = "labelSelector fieldSelector resourceVersion timeoutSeconds watch allowWatchBookmarks pretty limit".split(" ");

export function parsePath(pathAndQuery: string): Source | undefined {
  const [path = "", ...query] = pathAndQuery.split("?");
  const [, core, grouped, watch, namespace, plural, name] = PATH.exec(path) ?? [];
  const apiVersion = core ?? grouped;
  // The server watches a single object only under /watch/.
  if (!apiVersion || !plural || (name && !watch)) return undefined;
  return { collection: { apiVersion, plural }, namespace, name, query: new URLSearchParams(query.join("?")) };
}

/** As in client-node, a parameter replaces the one of that name in the path. */
export function sourceOf(path: string, parameters: Record<string, string | number | boolean | undefined>): Source {
  const source = parsePath(path);
  if (!source) throw invalid(`${JSON.stringify(path)} is not the path of a collection, such as /api/v1/namespaces/default/pods`);
  for (const [name, value] of Object.entries(parameters)) {
    if (value !== undefined) source.query.set(name, value.toString());
  }
  return source;
}

export function selectionOf({ namespace, name, query }: Source): DropInOptions {
  const unknown = query.keys().find((parameter) => !PARAMETERS.includes(parameter));
  if (unknown) throw invalid(`kube-vigil does not take the parameter ${unknown}`);
  const [labelSelector, fieldSelector] = [query.get("labelSelector") ?? "", query.get("fieldSelector") ?? ""];
  return { namespace, allNamespaces: !namespace, name, labelSelector, fieldSelector };
}
