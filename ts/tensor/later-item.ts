import { type DownloadHandle, native } from '../native/index.js';
import { Owned } from './ownership.js';
import { bytesOf, type Tensor } from './tensor.js';

/** An f64 scalar on its way to the host. Reading it after some later read takes no second wait for the device. */
export class LaterItem extends Owned {
  readonly #download: DownloadHandle;

  constructor(scalar: Tensor) {
    const download = native.startDownload(scalar.handle);
    super();
    this.#download = download;
  }

  /** It can be read once. */
  read(): number {
    const value = new Float64Array(1);
    native.finishDownload(this.#download, bytesOf(value));
    return value[0] as number;
  }

  protected override release(): void {
    native.closeDownload(this.#download);
  }
}
