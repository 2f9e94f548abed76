// Finds out what an informer's list function selects. The watch then lists by itself, in far less memory.
import { type KubeConfig, type KubernetesObject, type ListPromise, Observable, type RequestContext } from "@kubernetes/client-node";
import { type Source, parsePath } from "./source.mjs";

type List = Awaited<ReturnType<ListPromise<KubernetesObject>>>;
/** A call of client-node's is a chain of these, from the request to the decoded answer. */
type Step = (value: unknown) => unknown;

export interface Listing {
  /** The informer's source, with the selectors that the function sent to the server. None if that was not seen. */
  narrowed: Source | undefined;
  outcome: Promise<{
    /** Whether the object existed, and the function has left it out. */
    isLeftOut: (object: KubernetesObject) => boolean;
    isRaw: boolean;
  }>;
}

/** The answer to a call of client-node's. It shows whether anyone waits for it, and `await` goes through `then` too. */
class Answer<T> extends Promise<T> {
  isAwaited = false;
  #askAgain: (() => Promise<T>) | undefined;
  #whole: Promise<T> | undefined;

  // oxlint-disable-next-line no-thenable
  override then<A, B>(...handlers: Parameters<typeof Promise.prototype.then<A, B>>): Promise<A | B> {
    this.isAwaited = true;
    return this.#askAgain ? (this.#whole ??= this.#askAgain()).then(...handlers) : super.then(...handlers);
  }

  /** Takes this answer for the caller alone. Whoever waits for it after all gets the one that `ask` gives. */
  takeOver(ask: () => Promise<T>): Promise<T> {
    const taken = super.then();
    this.#askAgain = () => taken.then(ask);
    return taken;
  }

  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }
}

/**
 * Calls the function once. If it only returns the promise of a call of client-node's, no code of the
 * program sees the list, and one object of it is enough. Any other function gets its list whole.
 */
export function callListFunction(config: KubeConfig, source: Source, listFn: ListPromise<KubernetesObject>): Listing {
  const requests: RequestContext[] = [];
  const steps: Step[] = [];
  const restorers = [
    intercept(Object.getPrototypeOf(config), "applySecurityAuthentication", (result, request) => {
      requests.push(request as RequestContext);
      return result;
    }),
    intercept(Observable.prototype, "pipe", (result, step) => {
      steps.push(step as Step);
      return result;
    }),
    intercept(Observable.prototype, "toPromise", (result) => Answer.resolve(result)),
  ];
  let list: Promise<List>;
  try {
    list = listFn();
  } catch (error) {
    list = Promise.reject(error);
  } finally {
    for (const restore of restorers) restore();
  }
  const request = requests.length === 1 ? requests[0] : undefined;
  const asked = request && parsePath(request.getUrl().slice(config.getCurrentCluster()?.server.replace(/\/$/, "").length));
  const narrowed = asked && narrow(source, asked);
  if (!narrowed || !(list instanceof Answer) || list.isAwaited) return { narrowed, outcome: Promise.resolve(list).then(outcomeOfWhole) };
  const wholeUrl = request.getUrl();
  request.setQueryParam("limit", "1");
  const repeatWhole = (): Promise<List> => {
    request.setUrl(wholeUrl);
    return steps.reduce<Promise<unknown>>((value, step) => value.then(step), Promise.resolve(request)) as Promise<List>;
  };
  const isElsewhere = ({ metadata }: KubernetesObject): boolean => !!asked.namespace && asked.namespace !== metadata?.namespace;
  const outcome = (list as Answer<List>).takeOver(repeatWhole).then((first) => ({
    isLeftOut: (object: KubernetesObject) => isElsewhere(object) && existedAt(object, first.metadata?.resourceVersion),
    isRaw: first.constructor === Object,
  }));
  return { narrowed, outcome };
}

function outcomeOfWhole({ items, metadata }: List): Awaited<Listing["outcome"]> {
  const keyOf = (object: KubernetesObject): string => `${object.metadata?.namespace ?? ""}/${object.metadata?.name}`;
  // Nothing says which objects a single page could have had.
  const [version, listed] = [metadata?._continue ? undefined : metadata?.resourceVersion, new Set(items?.map(keyOf))];
  return {
    isLeftOut: (object) => existedAt(object, version) && !listed.has(keyOf(object)),
    isRaw: typeof items?.[0]?.metadata?.creationTimestamp === "string",
  };
}

function existedAt(object: KubernetesObject, version: string | undefined): boolean {
  return Number(object.metadata?.resourceVersion) <= Number(version);
}

function narrow(source: Source, asked: Source): Source | undefined {
  const { apiVersion, plural } = source.collection;
  if (asked.collection.apiVersion !== apiVersion || asked.collection.plural !== plural) return undefined;
  const query = new URLSearchParams(source.query);
  for (const selector of ["labelSelector", "fieldSelector"]) {
    query.set(selector, [...new Set([query.get(selector), asked.query.get(selector)])].filter(Boolean).join(","));
  }
  return { ...source, query };
}

/** Passes each call's result, with its first argument, through `pass`, until the function that this gives is called. */
function intercept(owner: any, method: string, pass: (result: unknown, argument: unknown) => unknown): () => void {
  const original = owner?.[method];
  // A stand-in for a KubeConfig may be a plain object, whose prototype is that of every object.
  if (!original) return () => {};
  owner[method] = function (this: unknown, ...args: unknown[]): unknown {
    return pass(original.apply(this, args), args[0]);
  };
  return () => (owner[method] = original);
}
