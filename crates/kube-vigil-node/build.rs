fn main() {
    napi_build::setup();
    // napi's macros describe each export there, and a test makes node/addon.d.ts from that.
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    println!("cargo::rustc-env=NAPI_TYPE_DEF_TMP_FOLDER={out}");
}
