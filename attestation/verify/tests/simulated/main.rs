//! Evidence under a test root. Each case spoils one thing and must be refused for that alone.
//! The `nothing_spoiled` case of each group is the control for all its others.

/// Makes a test of each `name: outcome, change;`, where `outcome` is as [`Scene::gives`] takes it.
macro_rules! cases {
    ($scene:ident = $start:expr; $($name:ident: $outcome:expr, $change:expr;)+) => {
        #[test]
        fn nothing_spoiled() {
            $start.gives(ACCEPTED);
        }

        $(#[test]
        fn $name() {
            let mut $scene = $start;
            $change;
            $scene.gives($outcome);
        })+
    };
}

mod claims;
mod connection;
mod firmware;
mod google;
mod gpu;
mod gpu_kinds;
mod hostile;
#[path = "../oracles/mod.rs"]
mod oracles;
mod pki;
mod policy;
mod release;
mod saved;
mod scene;
mod second_opinion;
mod snp;
mod tdx;
mod terms;
