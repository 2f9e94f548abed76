export { type Cache, type CacheOptions, type Reader, cache } from "./cache.js";
export { VigilError } from "./error.js";
export type { Health, KubernetesObject, Notice, QueryOptions, WatchEvent } from "./types.js";
export { type WaitOptions, waitUntil } from "./wait.js";
export { type Watch, type WatchOptions, watch } from "./watch.js";
