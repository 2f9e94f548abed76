export interface ObjectMeta {
  name?: string;
  generateName?: string;
  namespace?: string;
  uid?: string;
  resourceVersion?: string;
  generation?: number;
  creationTimestamp?: string;
  deletionTimestamp?: string;
  deletionGracePeriodSeconds?: number;
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
  ownerReferences?: OwnerReference[];
  finalizers?: string[];
  managedFields?: { manager?: string; operation?: string; subresource?: string; time?: string; fieldsV1?: object }[];
}

export interface OwnerReference {
  apiVersion: string;
  kind: string;
  name: string;
  uid: string;
  controller?: boolean;
  blockOwnerDeletion?: boolean;
}

/** An object as the server's JSON has it, so times are strings. */
export interface KubernetesObject {
  apiVersion?: string;
  kind?: string;
  metadata?: ObjectMeta;
}

export type Change<T = KubernetesObject> =
  | { type: "ADDED" | "MODIFIED"; object: T }
  | {
      type: "DELETED";
      object: T;
      /** A list showed that it is gone. The object then has only its name, UID and version. */
      inferred: boolean;
    };

/** Per object, events come in order and none comes twice. `SYNCED` ends the initial state. */
export type WatchEvent<T = KubernetesObject> = Change<T> | { type: "SYNCED" };

/** The program is to make this call, and then to settle it. */
export interface Call<T> {
  type: "CALL";
  call: number;
  event: Change<T>;
}

/** Which objects to watch, and how. Durations are in milliseconds. */
export interface QueryOptions {
  /** The default is the context's namespace, as with kubectl. */
  namespace?: string;
  allNamespaces?: boolean;
  name?: string;
  labelSelector?: string;
  fieldSelector?: string;
  /** How old the view may be before it is stale: 5,000 or more. The default is 90 s, or 30 s on HTTP/1.1. */
  maxStaleness?: number;
  /** How often to compare the view with the server. The default is 10 minutes, and 0 means never. */
  auditInterval?: number;
  /** Ends with an error after being stale for this long. By default it never gives up. */
  giveUpAfter?: number;
  /** A file to read instead of `KUBECONFIG`, `~/.kube/config` or the pod's service account. */
  kubeconfig?: string;
  context?: string;
  /** Closes the watch. What is pending then fails with the signal's reason. */
  signal?: AbortSignal;
}

/** In place of `namespace`. Each namespace has its own watch, and one that is refused holds back only itself. */
export interface SeveralNamespaces {
  /** It needs no cluster-wide rights, and `setNamespaces` changes it. */
  namespaces?: readonly string[];
  /** The namespaces whose labels match, as they come and go. */
  namespaceSelector?: string;
}

export type ErrorKind =
  | "Config"
  | "Credentials"
  | "Certificate"
  | "Network"
  | "Timeout"
  | "Api"
  | "BadData"
  | "Decode"
  | "InvalidInput"
  | "UnknownKind"
  | "VersionExpired"
  | "GaveUp"
  | "Stale"
  | "Closed"
  | "Aborted"
  | "WaitFailed"
  | "Checkpoint"
  | "LogGap"
  | "Unfinished"
  | "HistoryLost";

export interface ErrorDetails {
  kind: ErrorKind;
  message: string;
  status?: { code: number; reason: string; message: string } | null;
  objects?: WaitEntry[];
}

/** How one object of a wait stands. */
export interface WaitEntry {
  apiVersion: string;
  kind: string;
  namespace: string | null;
  name: string;
  state: "met" | "waiting" | "missing" | "failed" | "stuck";
  /** What sort of thing holds it up, such as `missing` or `state`. */
  hindrance?: string;
  /** The same in words. */
  reason: string;
  /** What its pods and its events say. */
  causes: { pod?: string; container?: string; reason: string; exitCode?: number; message: string }[];
}

export interface Health {
  state: "syncing" | "live" | "reconnecting" | "stale" | "ended";
  synced: boolean;
  objects: number;
  /** How old the view may be, at most. Null before the first sync, and while it is known to be wrong. */
  ageSeconds: number | null;
  /** Why that age is only presumed, if it is not proven. */
  unproven: string | null;
  lastError: ErrorDetails | null;
  failuresInARow: number;
  /** How long events have waited for the program to take them or to finish with them. */
  consumerLagSeconds: number;
  /** Of several namespaces, those that are refused or stale, if there are any. */
  heldBack?: string[];
}

/** News of the connection, such as `Connected`, `NetworkError` or `RolledBack`. */
export interface Notice {
  type: string;
  error?: ErrorDetails;
  version?: string;
  attempt?: number;
  count?: number;
  namespace?: string;
}

export interface HealthEvents {
  /** The view is older than its limit, or known to be wrong. */
  stale: [health: Health];
  /** It is current again. */
  live: [health: Health];
  notice: [notice: Notice];
}
