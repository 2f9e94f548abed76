// A module of Pepr's that prints the name of each pod. `cargo xtask install-check` runs it with the alias in place.
import assert from "node:assert/strict";
import { Capability, K8s, PeprModule, a } from "pepr";

assert.ok("health" in K8s(a.Pod).Watch(() => {}), "Pepr has the original watcher");

const capability = new Capability({ name: "pods", description: "Prints pods", namespaces: ["default"] });
capability.When(a.Pod).IsCreatedOrUpdated().InNamespace("default").Reconcile((pod: a.Pod): void => console.log(pod.metadata?.name));

const pepr = { uuid: "check", onError: "reject", alwaysIgnore: { namespaces: [] } } as const;
// Its server for webhooks stays off.
void new PeprModule({ description: "", pepr }, [capability], { deferStart: true });
