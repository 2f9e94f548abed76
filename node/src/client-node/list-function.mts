// Finds out what an informer's list function selects. The watch then lists by itself, in far less memory.
import { type KubeConfig, type KubernetesObject, type ListPromise, Observable, type RequestContext } from "@kubernetes/client-node";
import { type Source, parsePath } from "./source.mjs";

export interface Listing {
  /** The informer's source, narrowed by what the function asked the server for. None if that was not seen. */
  narrowed: Source | undefined;
  /** Gives a test for the objects that existed, and that the function has left out. */
  outcome: Promise<(object: KubernetesObject) => boolean>;
}

/**
 * Calls the function once. If it only returns the promise of a call of client-node's, no code of the
 * program sees the list, and one object of it is enough. Any other function gets its list whole.
 */
export function callListFunction(config: KubeConfig, source: Source, listFn: ListPromise<KubernetesObject>): Listing {
  const [requests, promises] = [[] as RequestContext[], new Set<unknown>()];
  const unspies = [
    spy(Object.getPrototypeOf(config), "applySecurityAuthentication", (request) => requests.push(request as RequestContext)),
    spy(Observable.prototype, "toPromise", (_, promise) => promises.add(promise)),
  ];
  let list: ReturnType<typeof listFn>;
  try {
    list = listFn();
  } catch (error) {
    list = Promise.reject(error);
  } finally {
    for (const unspy of unspies) unspy();
  }
  const request = requests.length === 1 ? requests[0] : undefined;
  const narrowed = request && narrow(source, request.getUrl().slice(config.getCurrentCluster()?.server.replace(/\/$/, "").length));
  if (narrowed && promises.has(list)) {
    request.setQueryParam("limit", "1");
    return { narrowed, outcome: list.then(() => () => false) };
  }
  return { narrowed, outcome: Promise.resolve(list).then(leftOutOf) };
}

function leftOutOf({ items, metadata }: Awaited<ReturnType<ListPromise<KubernetesObject>>>): (object: KubernetesObject) => boolean {
  const keyOf = (object: KubernetesObject): string => `${object.metadata?.namespace ?? ""}/${object.metadata?.name}`;
  // After a page, or a list with no version, nothing says which objects it could have had.
  const version = metadata?._continue ? Number.NaN : Number(metadata?.resourceVersion);
  const listed = new Set(items?.map(keyOf));
  return (object) => Number(object.metadata?.resourceVersion) <= version && !listed.has(keyOf(object));
}

function narrow(source: Source, path: string): Source | undefined {
  const asked = parsePath(path);
  const { apiVersion, plural } = source.collection;
  if (asked?.collection.apiVersion !== apiVersion || asked.collection.plural !== plural) return undefined;
  const query = new URLSearchParams(source.query);
  for (const selector of ["labelSelector", "fieldSelector"]) {
    query.set(selector, [...new Set([query.get(selector), asked.query.get(selector)])].filter(Boolean).join(","));
  }
  return { ...source, namespace: source.namespace ?? asked.namespace, query };
}

/** Shows `see` the first argument and the result of each call, until the function that this gives is called. */
function spy(owner: any, method: string, see: (argument: unknown, result: unknown) => void): () => void {
  const original = owner[method];
  owner[method] = function (this: unknown, ...args: unknown[]): unknown {
    const result: unknown = original.apply(this, args);
    see(args[0], result);
    return result;
  };
  return () => (owner[method] = original);
}
