// The conformance suite's servers name no address, and so would listen on every interface.
const dns = require("node:dns");
const { Server } = require("node:net");

const { listen } = Server.prototype;
const { lookup } = dns;

Server.prototype.listen = function (port, ...rest) {
  // The suite reads its port straight away, so the look-up of the address must answer at once.
  dns.lookup = (address, ...more) =>
    more[0].all ? more.at(-1)(null, [{ address, family: 4 }]) : more.at(-1)(null, address, 4);
  try {
    return listen.call(this, port, "127.0.0.1", ...rest);
  } finally {
    dns.lookup = lookup;
  }
};
