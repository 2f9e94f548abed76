// Gives the server's JSON the shape that client-node's types promise, and that its serializer needs.
// That library's own deserializer takes ten times as long as parsing, and drops the fields that it does not know.
import * as library from "@kubernetes/client-node";

interface Model {
  attributeTypeMap?: { name: string; baseName: string; type: string }[];
}

type Tree = Record<string, unknown>;
type Reviver = (value: any) => unknown;

const models = library as unknown as Record<string, Model | undefined>;
/** By the name of a type. One that JSON has as it is needs none. */
const revivers = new Map<string, Reviver | undefined>([["Date", (time: string) => new Date(time)]]);
const COLLECTION = /^Array<(.+)>$|^\{ \[key: string\]: (.+); \}$/;

/** Changes the object in place. That of a custom resource stays as it is, as in client-node. */
export function asModel<T extends library.KubernetesObject>(object: T): T {
  const type = typeOf(object);
  if (type) reviverOf(type)?.(object);
  return object;
}

function typeOf({ apiVersion = "", kind }: library.KubernetesObject): string | undefined {
  const [version = "", group = "core"] = apiVersion.split("/").toReversed();
  if (group.includes(".") && !group.endsWith(".k8s.io")) return undefined;
  const type = capitalized(version) + kind;
  // Where two groups have a kind of the same name, its type starts with the group.
  return [capitalized(group.split(".")[0] ?? "") + type, type].find((name) => models[name]?.attributeTypeMap);
}

function capitalized(word: string): string {
  return word.charAt(0).toUpperCase() + word.slice(1);
}

function reviverOf(type: string): Reviver | undefined {
  if (revivers.has(type)) return revivers.get(type);
  const [, ofArray, ofMap] = COLLECTION.exec(type) ?? [];
  const element = ofArray ?? ofMap;
  revivers.set(type, element ? collectionReviver(reviverOf(element)) : modelReviver(type));
  return revivers.get(type);
}

function collectionReviver(revive: Reviver | undefined): Reviver | undefined {
  if (!revive) return undefined;
  return (values: Tree) => {
    for (const key of Object.keys(values)) values[key] &&= revive(values[key]);
    return values;
  };
}

function modelReviver(type: string): Reviver | undefined {
  const steps: { name: string; baseName: string; revive: Reviver | undefined }[] = [];
  // A field such as `from` is `_from` in the type. It keeps both names, so that it survives a write as JSON too.
  const reviveModel = (tree: Tree): Tree => {
    for (const { name, baseName, revive } of steps) {
      const value = tree[baseName];
      if (value !== undefined) tree[name] = value && revive ? revive(value) : value;
    }
    return tree;
  };
  // The schema of a CRD contains itself.
  revivers.set(type, reviveModel);
  for (const { name, baseName, type: inner } of models[type]?.attributeTypeMap ?? []) {
    const revive = reviverOf(inner);
    if (revive || name !== baseName) steps.push({ name, baseName, revive });
  }
  return steps.length > 0 ? reviveModel : undefined;
}
