//! Promise 7: only those who hold the secret get in, and those who do not cost the others nothing.
//!
//! Every connection here goes to a listener that the case itself has just opened.

use std::{
    io::{self, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
};

use weft::{Address, ErrorKind, Fabric, Name, Selector};

use super::side::{departure, expect, fails, names};
use crate::harness::{Context, Outcome, cases};

cases![
    junk_silence_and_wrong_keys_neither_get_in_nor_keep_a_client_out,
    listening_beyond_loopback_needs_a_key,
    an_address_hides_its_secret_from_debug_output,
];

fn knock(name: &Name) -> io::Result<Box<dyn Write>> {
    let name = name.to_string();
    Ok(match name.starts_with('/') {
        true => Box::new(UnixStream::connect(name)?),
        false => Box::new(TcpStream::connect(name)?),
    })
}

fn junk_silence_and_wrong_keys_neither_get_in_nor_keep_a_client_out(cx: &Context) -> Outcome {
    let open = |key| Fabric::open(cx.with("auth_key", key)?)?.endpoint();
    let (mut server, mut stranger) = (open("the right key")?, open("a wrong key")?);
    let (_directory, names) = names();
    let mut random = fastrand::Rng::with_seed(3);
    for name in names {
        let name = server.listen(&name)?;
        let mut loiterers = Vec::new();
        for visitor in 0..200_usize {
            let mut stream = knock(&name).expect("the listener takes connections");
            let mut junk = vec![0xff; [0, 1, 0, 7, 0, 64, 0, 3000][visitor % 8]];
            if visitor % 3 > 0 {
                random.fill(&mut junk);
            }
            // The listener may well have hung up.
            let _ = stream.write(&junk);
            loiterers.extend((visitor % 5 > 0).then_some(stream));
        }
        let error = fails(stranger.connect_name(&name), ErrorKind::Denied);
        assert!(error.to_string().contains("FABRIC_AUTH_KEY"), "{error}");
        let mut client = open("the right key")?;
        let peer = client.connect_name(&name)?;
        client.send(peer, 1, &[])?;
        let joined = server.accept();
        assert_eq!(server.peer(joined)?.address, client.address(), "a stranger got in");
        expect(&mut server, Selector::ANY.from(joined), 1, 0)?;
        assert!(server.next_event().is_none(), "a stranger got in");
        drop(client);
        departure(&mut server, joined);
    }
    Ok(())
}

fn listening_beyond_loopback_needs_a_key(cx: &Context) -> Outcome {
    // Not `cx.config`, which may hold a key.
    let provider = crate::fault::Faults::new(0).wrap_shared(cx.provider.clone());
    let config = weft::Config::new().register(provider).set("provider", cx.provider.name())?;
    let error = Fabric::open(config)?.endpoint()?.listen(&"0.0.0.0:0".parse()?);
    let error = error.expect_err("it listened to everyone with no key");
    assert!(error.to_string().contains("FABRIC_AUTH_KEY"), "{error}");
    Ok(())
}

fn an_address_hides_its_secret_from_debug_output(cx: &Context) -> Outcome {
    let address = cx.endpoint()?.address();
    let (text, shown) = (address.to_string(), format!("{address:?}"));
    assert_eq!(text.parse::<Address>()?, address);
    let leaks = (0..text.len() - 24).any(|at| shown.contains(&text[at..at + 24]));
    assert!(!leaks, "{shown}");
    Ok(())
}
