//! kubectl looks for a program of this name to complete a plugin's arguments. It passes them on to
//! the `kubectl-vigil` beside it.

use std::{env, io, process::Command};

fn main() -> io::Result<()> {
    let plugin =
        env::current_exe()?.with_file_name(format!("kubectl-vigil{}", env::consts::EXE_SUFFIX));
    Command::new(plugin).arg("__complete").args(env::args_os().skip(1)).status().map(drop)
}
