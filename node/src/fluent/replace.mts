// Puts our watcher into a copy of kubernetes-fluent-client. The alias for Pepr has the original under another name.
import { createRequire } from "node:module";
import type * as Original from "kubernetes-fluent-client";
import type { GenericClass, KubernetesObject } from "kubernetes-fluent-client";
import type { WatchAction } from "kubernetes-fluent-client/dist/fluent/shared-types.js";
import type { K8sFilteredActions, K8sUnfilteredActions, Paths, WatcherType } from "kubernetes-fluent-client/dist/fluent/types.js";
import type { KubeConfig } from "../kubeconfig.mjs";
import type { Filters, WatchCfg } from "./source.mjs";
import { Watcher } from "./watcher.mjs";

export interface Filtered<M extends GenericClass, K extends KubernetesObject> extends Omit<K8sFilteredActions<M, K>, "Watch"> {
  WithField<P extends Paths<K>>(key: P, value: string): Filtered<M, K>;
  WithLabel(key: string, value?: string): Filtered<M, K>;
  /** It also has the original's type, so that it fits where a program has named that. */
  Watch(callback: WatchAction<M>, config?: WatchCfg): Watcher<M> & WatcherType<M>;
}

export interface Unfiltered<M extends GenericClass, K extends KubernetesObject> extends Filtered<M, K>, K8sUnfilteredActions<K> {
  InNamespace(namespace: string): Filtered<M, K>;
}

export interface Replaced {
  K8s: <M extends GenericClass, K extends KubernetesObject = InstanceType<M>>(model: M, filters?: Filters) => Unfiltered<M, K>;
  Watcher: new <M extends GenericClass>(model: M, filters: Filters, callback: WatchAction<M>, config?: WatchCfg) => Watcher<M>;
}

type Actions = Record<string, ((...args: unknown[]) => unknown) | undefined>;

/** `url` is that of the original's main module. */
export function replaceWatcher(original: Pick<typeof Original, "K8s" | "modelToGroupVersionKind">, url: string): Replaced {
  // The original's verbs find their cluster so, which is not always as kubectl does. They never impersonate.
  function kubeconfig(): KubeConfig {
    const config = new (createRequire(url)("@kubernetes/client-node").KubeConfig)();
    config.loadFromDefault();
    delete config.getCurrentUser()?.impersonateUser;
    return config;
  }

  class OurWatcher<M extends GenericClass> extends Watcher<M> {
    constructor(model: M, filters: Filters, callback: WatchAction<M>, config?: WatchCfg) {
      // The original's table also has the kinds that the program has registered.
      super({ kind: () => filters.kindOverride || original.modelToGroupVersionKind(model.name), kubeconfig }, filters, callback, config);
    }
  }

  function K8s(model: GenericClass, filters: Filters = {}): unknown {
    // The original's filter calls write into `filters`, and give the actions that are left.
    const replace = (actions: Actions): object => {
      const filtering = ["InNamespace", "WithField", "WithLabel"].filter((name) => actions[name]);
      return {
        ...actions,
        ...Object.fromEntries(filtering.map((name) => [name, (...args: unknown[]) => replace(actions[name]?.(...args) as Actions)])),
        Watch: (callback: WatchAction<GenericClass>, config?: WatchCfg) => new OurWatcher(model, filters, callback, config),
      };
    };
    return replace(original.K8s(model, filters) as unknown as Actions);
  }

  return { K8s: K8s as Replaced["K8s"], Watcher: OurWatcher };
}
