// Reads kubernetes-fluent-client's ways of naming a collection and of tuning a watch. As there, what is not known is ignored.
import type { GroupVersionKind } from "kubernetes-fluent-client";
import { invalid } from "../error.js";
import type { Collection, DropInOptions } from "../session.js";

export interface WatchCfg {
  /** Gives up when this many retries in a row have failed. */
  resyncFailureMax?: number;
  /** The least wait before a retry, of the watch or of a callback that threw. It is 5 for a callback, and for a watch with `resyncFailureMax`. */
  resyncDelaySec?: number;
  /** How often to compare the view with the server. */
  relistIntervalSec?: number;
  /** How old the view may be before it is stale. Less than 5 counts as 5. */
  lastSeenLimitSeconds?: number;
  /** Gives only what changed after this version. If the server has forgotten it, all that exists is added. */
  resourceVersion?: string;
  /** The older name of `resyncFailureMax`. */
  retryMax?: number;
  /** The older name of `resyncDelaySec`. */
  retryDelaySec?: number;
  /** It has no effect: HTTP/2 is used wherever the server has it. */
  useHTTP2?: boolean;
}

export interface Filters {
  kindOverride?: GroupVersionKind;
  fields?: Record<string, string>;
  labels?: Record<string, string>;
  name?: string;
  namespace?: string;
}

/** Our retries come sooner, so a limit on their number would end the watch in an outage that the original outlasts. */
const ORIGINAL_DELAY_SECONDS = 5;

export function collectionOf(found: GroupVersionKind | undefined): Collection {
  if (!found) throw invalid("the model's kind is not known; call RegisterKind, or give kindOverride");
  if (found.group && !found.version) throw invalid(`the kind ${found.kind} has no version`);
  return {
    apiVersion: found.group ? `${found.group}/${found.version}` : "v1",
    plural: found.plural || `${found.kind.toLowerCase()}s`,
    kind: found.kind,
  };
}

export function optionsOf({ namespace, name, labels, fields }: Filters, config: WatchCfg): DropInOptions {
  const retryLimit = config.resyncFailureMax ?? config.retryMax ?? Infinity;
  const hasLimit = retryLimit < 2 ** 32;
  return {
    namespace: namespace || undefined,
    allNamespaces: !namespace,
    name: name || undefined,
    labelSelector: Object.entries(labels ?? {}).map(labelTerm).join(","),
    fieldSelector: Object.entries(fields ?? {}).map(fieldTerm).join(","),
    fromVersion: config.resourceVersion || undefined,
    retryLimit: hasLimit ? Math.max(Math.ceil(retryLimit), 0) : undefined,
    retryDelay: milliseconds(config.resyncDelaySec ?? config.retryDelaySec ?? (hasLimit ? ORIGINAL_DELAY_SECONDS : undefined), 0),
    auditInterval: milliseconds(config.relistIntervalSec, 1),
    maxStaleness: milliseconds(config.lastSeenLimitSeconds, 5),
  };
}

function milliseconds(seconds: number | undefined, least: number): number | undefined {
  return seconds === undefined || seconds === null ? undefined : Math.min(Math.max(seconds, least), 2 ** 32) * 1000;
}

function fieldTerm([field, value]: [string, string]): string {
  return `${field}=${String(value).replace(/[\\,=]/g, "\\$&")}`;
}

/** With no value, the key is a term of its own, such as `app`, `!app` or `app in (a,b)`. */
function labelTerm([key, value]: [string, string]): string {
  // A selector has no escapes, so the rest would become another term.
  if (String(value).includes(",")) throw invalid(`${JSON.stringify(value)} is not a label's value`);
  return value ? `${key}=${value}` : key;
}
