// The addon, from crates/kube-vigil-node. Each string that stands for an object is JSON.
import { platformFile } from "./platform.js";

export interface Connection {
  query(kind: string, options: string, spent: number): Query;
}

export interface Query {
  lookUp(timeout?: number): Promise<string | null>;
  watch(): Promise<Feed>;
  cache(): Promise<Store>;
  wait(goal: string): Promise<string[]>;
  close(): void;
}

export interface Feed {
  next(): Promise<string[] | null>;
  finish(): void;
  lagSeconds(): number;
  monitor(): Monitor;
}

export interface Store {
  synced(timeout?: number): Promise<void>;
  lastKnown(): Store;
  get(namespace: string, name: string): string | null;
  list(namespace?: string, labelSelector?: string): string[];
  size(): number;
  ensureFresh(limit?: number): void;
  catchUp(timeout: number): Promise<void>;
  subscribe(): Feed;
  monitor(): Monitor;
}

export interface Monitor {
  health(): string;
  nextNotice(): Promise<string | null>;
}

interface Addon {
  connect(settings: string): Promise<Connection>;
  checkGoal(goal: string): void;
}

export const addon: Addon = require(platformFile("kube-vigil.node"));
