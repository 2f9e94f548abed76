export { type Cache, type CacheOptions, cache } from "./cache.js";
export { VigilError } from "./error.js";
export { type HandleOptions, type Handler, type Handling, handle } from "./handle.js";
export { type LogLine, type LogOptions, type Logs, logs } from "./logs.js";
export type { Reader } from "./reader.js";
export type {
  Change,
  ErrorKind,
  Health,
  KubernetesObject,
  Notice,
  ObjectMeta,
  OwnerReference,
  QueryOptions,
  WaitEntry,
  WatchEvent,
} from "./types.js";
export { type Release, type ReleaseOptions, type WaitOptions, waitUntil } from "./wait.js";
export { type Watch, type WatchOptions, watch } from "./watch.js";
