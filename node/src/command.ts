#!/usr/bin/env node
// Becomes kubectl-vigil, so that signals and the exit code need no passing on.
import { spawnSync } from "node:child_process";
import { accessSync, constants } from "node:fs";
import { platformFile } from "./platform.js";

const program = platformFile(process.platform === "win32" ? "kubectl-vigil.exe" : "kubectl-vigil");
const args = process.argv.slice(2);

try {
  // An execve that fails aborts Node.js.
  accessSync(program, constants.X_OK);
  if (process.platform !== "win32") process.execve?.(program, [program, ...args], process.env);
  // Windows cannot replace a process. Its console gives Ctrl-C to the command too.
  process.on("SIGINT", () => {});
  const { status, error } = spawnSync(program, args, { stdio: "inherit" });
  if (error) throw error;
  process.exit(status ?? 1);
} catch (error) {
  console.error(`error: cannot run ${program}: ${error instanceof Error ? error.message : error}`);
  process.exit(126);
}
