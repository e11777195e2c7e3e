import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from PIL import Image

from lightning_pastacc.experiments.folders import image_folder
from lightning_pastacc.profiling import load_records
from lightning_pastacc.profiling.cli import TASKS


@pytest.fixture(autouse=True)
def configs():
    with initialize_config_module("lightning_pastacc.conf", version_base="1.3"):
        yield


def profile(folder, name, *overrides):
    cfg = compose(name, [f"records='{folder}/records'", "trainer=cpu", *overrides])
    TASKS[cfg.task](cfg, folder)


def images(folder, colours):
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(8):
            Image.new("RGB", (9 + number, 12), colour).save(folder / name / f"{number}.png")
    return folder


def test_sweep_score_and_pick(tmp_path, capsys):
    small = ["model.hidden=16", "training.epochs=4", "training.train_samples=250", "training.test_samples=400"]
    small += ["grid.optimizer._target_=[torch.optim.Adam]", "grid.model.activation=[ReLU,Tanh]", "budget=0.5"]
    small += ["grid.optimizer.lr=[1e-5,1e-4,1e-3,1e-2,1e-1]"]
    profile(tmp_path, "profile", *small, "percents=[50]", "folds=2")
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="method")["relative_rmse"]
    assert len(scores) == 7
    assert scores["forecast"] < scores["mean"]
    assert (tmp_path / "forecasts.png").read_bytes().startswith(b"\x89PNG")

    profile(tmp_path, "profile", *small, "+candidates.optimizer.lr=[2e-5,5e-2]")
    assert pd.read_csv(tmp_path / "candidates.csv")["optimizer.lr"].tolist() == [5e-2, 5e-2, 2e-5, 2e-5]
    assert len(load_records(tmp_path / "records")) == 10  # the sweep was not trained again
    assert sum(record.epochs for record in load_records(tmp_path / "records" / "brief")) == 8
    assert "for 8 of their 16 epochs" in capsys.readouterr().out


def test_rank_models_on_a_users_images(tmp_path):
    path = images(tmp_path / "crops", {"rust": "red", "well": "green"})
    named = ["+data@named.crops=image_folder", f"named.crops.path='{path}'", "named.crops.size=8"]
    training = ["training.patience=2", "training.train_samples=200", "training.epochs=8", "optimizer.lr=0.02"]
    profile(tmp_path, "profile_rank", *named, *training, "datasets=[digits,crops]", "models=[mlp,cnn]")
    scores = pd.read_csv(tmp_path / "scores.csv", index_col=[0, 1])
    assert scores.loc["final accuracy", "crops"].tolist() == [1, 1]
    assert scores.loc["epochs", "crops"].max() < 8
    assert scores.loc["final accuracy", "digits"].min() > 0.6


def test_edited_data_is_trained_on_again(tmp_path):
    arguments = ["+data@named.mine=csv", f"named.mine.path='{tmp_path}/in.csv'", "datasets=[digits,mine]"]
    arguments += ["models=[mlp]", "training.epochs=1"]
    for rows, records in (("1,a\n2,b\n", 2), ("1,a\n2,b\n", 2), ("1,b\n2,a\n", 3)):
        (tmp_path / "in.csv").write_text("x,y\n" + rows * 8)
        profile(tmp_path, "profile_rank", *arguments)
        assert len(load_records(tmp_path / "records")) == records


def test_rank_a_table_whose_names_stay_text(tmp_path):
    rows = "".join(f"{name},=A1,{cost}\n{name},$\\b$,2\n" for name, cost in (("=x", 1), ("y", 1), ("z", 3)))
    (tmp_path / "in.csv").write_text("data set,swarm,cost\n" + rows)
    arguments = [f"scores.path='{tmp_path}/in.csv'", "scores.best=lowest", "base=z"]
    profile(tmp_path, "profile_rank", *arguments, "+groups.one=['=x',y]", "+groups.two=[z]")
    assert (tmp_path / "ranks.csv").read_text().split()[:2] == ["criterion,dataset,'=A1,$\\b$", "score,'=x,1.0,2.0"]
    assert (tmp_path / "base.csv").read_text().splitlines()[-1] == "score,kendall,1.0,1.0,0.0"
    assert (tmp_path / "groups.csv").read_text().splitlines()[-1] == "score,kendall,0.0,1.0,"
    with pytest.raises(ValueError, match="'w', which is not ranked"):
        profile(tmp_path, "profile_rank", *arguments, "+groups.one=[w]")


def test_a_setting_that_the_model_lacks_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"~grid\.model\.activation"):
        profile(tmp_path, "profile", "model=resnet18")


@pytest.mark.parametrize("name", ["vgg16", "resnet50", "inception_v3", "efficientnet"])
def test_backbones_take_small_grey_images(name):
    options = {"init_weights": False} if name == "inception_v3" else {}  # its initialiser reads values
    with torch.device("meta"):
        network = instantiate(compose(f"model/{name}").model, shape=(1, 28, 28), classes=7, **options)
        assert network(torch.zeros(2, 1, 28, 28)).shape == (2, 7)


def test_image_folders_keep_their_labels(tmp_path):
    train = images(tmp_path / "train", {".cache": "black", "rust": "red", "well": "lime"})
    data = image_folder(train, images(tmp_path / "test", {"well": "lime"}), size=4)
    assert (data.class_names, data.shape) == (("rust", "well"), (3, 4, 4))
    for pixels, labels in (data.train.tensors, data.test.tensors):
        assert torch.equal(pixels[:, 1, 0, 0], labels.float())
    (train / "rust" / "0.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"0\.png cannot be read"):
        image_folder(train)
