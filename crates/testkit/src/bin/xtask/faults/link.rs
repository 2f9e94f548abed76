//! One client's way to the API server.

use super::scenario::Route;
use anyhow::Result;
use std::net::SocketAddr;
use testkit::{ControlPlane, Haproxy, Nginx, Relay};

pub struct Link {
    /// Where the client connects.
    pub entrance: SocketAddr,
    /// The part that breaks.
    pub relay: Relay,
    _balancer: Option<Haproxy>,
    _nginx: Option<Nginx>,
}

impl Link {
    pub async fn start(plane: &ControlPlane, upstream: SocketAddr, route: Route) -> Result<Self> {
        let mut nginx = None;
        let (entrance, relay, balancer) = match route {
            Route::Direct => {
                let relay = Relay::start(upstream);
                (relay.addr(), relay, None)
            }
            Route::BehindNginx => {
                let relay = Relay::start(upstream);
                (
                    nginx.insert(Nginx::start(plane, relay.addr(), false, "").await).addr(),
                    relay,
                    None,
                )
            }
            Route::BeforeHttp1Balancer => {
                let balancer = Haproxy::start(plane, plane.addr(), "http/1.1").await?;
                let relay = Relay::start(balancer.addr);
                (relay.addr(), relay, Some(balancer))
            }
            Route::BehindHttp2Balancer => {
                let relay = Relay::start(plane.addr());
                let balancer = Haproxy::start(plane, relay.addr(), "h2,http/1.1").await?;
                (balancer.addr, relay, Some(balancer))
            }
        };
        Ok(Self { entrance, relay, _balancer: balancer, _nginx: nginx })
    }
}
